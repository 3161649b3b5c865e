-- Runs before ask.lua, and admits the commonest ask: one rate, no lease, counters that exist.
-- It makes no function and no table, which are most of a script's time. Anything else falls
-- through with nothing written.
if #ARGV[1] == 80 and not ARGV[2] then
  local sequence, _, now, cost, charges, kind, limit, burst, window, slack = struct.unpack('<dddddddddd', ARGV[1])
  local read = kind == 0 and redis.call('HGETALL', KEYS[2]) or redis.call('MGET', unpack(KEYS))
  local last = kind == 0 and redis.call('GET', KEYS[1]) or kind ~= 0 and read[1]
  local total = tonumber(read[2])
  if last and total and total > 0 and total < 2 ^ 50 and cost > 0 and charges == 1 then
    local last_sequence = struct.unpack('<d', last)
    local used, extra, at, expires, weight = total, 0, now, 0, 0
    if kind == 2 then
      extra = read[3] and tonumber(read[3]) or read[3] and 2 ^ 52 or 0
      weight = extra < 2 ^ 32 and extra * (window - now % window) or 2 ^ 52
      used = total + (weight - weight % window) / window
    elseif kind == 0 and read[1] == 'n' and read[3] == 'd' and not read[5] then
      used, extra, at, expires = struct.unpack('<dddd', read[4])
      weight = now > at and extra + (now - at) * limit or extra
      at, extra = now > at and now or at, weight % window
      used = total - used - (weight - extra) / window
      if used <= 0 then used, extra = 0, 0 end
    end
    local lasts = kind ~= 0 or expires >= at + (used + cost) * window / limit + slack / 2
    if lasts and weight < 2 ^ 52 and used + cost <= burst and last_sequence < sequence then
      redis.call('SET', KEYS[1], struct.pack('<dddd', sequence, 1, 1, 0), 'PX', '60000')
      local amount = cost == 1 and '1' or cost
      if kind ~= 0 then
        return struct.pack('<dddddd', 1, 1, 0, now, redis.call('INCRBY', KEYS[2], amount), extra)
      end
      redis.call('HINCRBY', KEYS[2], 'n', amount)
      redis.call('HSET', KEYS[2], 'd', struct.pack('<dddd', total - used, extra, at, expires))
      return struct.pack('<dddddd', 1, 1, 0, at, used + cost, extra)
    end
  end
end
