-- Runs before ask.lua, and admits the commonest ask: one rate, no lease, counters that exist.
-- Making the functions and strings that ask.lua needs is most of its time. Anything else falls
-- through with nothing changed.
local ask = ARGV[1]
if #ask == 136 and not ARGV[2] then
  local call, try, pack, unpack, counter = redis.call, redis.pcall, struct.pack, struct.unpack, KEYS[2]
  local sequence, _, now, cost, charges, _, follows_store, _, kind, _, window, slack, limit, burst, own, ends, length =
    unpack('<ddddddddddddddddd', ask)
  local read = kind == BUCKET and call('HGETALL', counter) or kind == SLIDING and call('MGET', counter, KEYS[3])
  local total = tonumber(read and read[kind == BUCKET and 2 or 1] or kind == FIXED and call('GET', counter))
  if total and total > 0 and total < 2 ^ 50 and total % 1 == 0 and cost > 0 and charges == 1 then
    local used, extra, at, expires, is_plain = total, 0, now, 0, kind == FIXED
    if kind == SLIDING then
      extra = read[2] and (tonumber(read[2]) or -1) or 0
      is_plain = extra >= 0 and extra <= MAX_COUNT
      used = is_plain and total + muldiv(ends - now, extra, length)
    elseif kind == BUCKET and read[1] == 'n' and read[3] == 'd' and not read[5]
      and (#read[4] > 32 and unpack('<d', read[4], 33)) == (own > 0 and limit) then
      used, extra, at, expires = unpack('<dddd', read[4])
      -- A clock may have stepped back.
      local time = follows_store == 1 and now - at > CLOCK_ERROR and try('TIME')
      is_plain = at - now <= LEAST_STEP and not (time and time[1] and now > time[1] * 1000000 + time[2] + CLOCK_ERROR)
      used, extra = drained(total > used and total - used or 0, extra, now - at, limit, window)
      at = now > at and now or at
      is_plain = is_plain and expiry_for(used + cost, limit, at, expires, window, slack) == expires
    end
    if is_plain and used + cost <= burst then
      -- One command both records this call and tells of a repeat. After a repeat or a failed
      -- charge, the record that was there is put back.
      local last = call('SET', KEYS[1], ask, 'PX', '60000', 'GET')
      if not last or unpack('<d', last) < sequence then
        local amount = cost == 1 and '1' or string.format('%.0f', cost)
        local count
        if kind ~= BUCKET then
          count = try('INCRBY', counter, amount)
        -- What has drained is true with or without the charge, so it goes first.
        elseif try('HSET', counter, 'd', pack(own > 0 and '<ddddd' or '<dddd', total - used, extra, at, expires, limit)) == 0 then
          count = try('HINCRBY', counter, 'n', amount)
        end
        if type(count) == 'number' then
          if own > 0 then
            -- As `note_rate` in counters.lua does.
            local life = string.format('%.0f', ((kind == BUCKET and expires or ends + slack) - now) / 1000)
            try('SET', KEYS[#KEYS], pack('<ddddd', limit, burst, own, count, ends), 'PX', life)
          end
          return pack('<dddddd', 1, 1, 0, at, kind == BUCKET and used + cost or count, extra)
        end
      end
      call('SET', KEYS[1], last or pack('<dddd', 0, 0, 0, 0), 'PX', '60000')
    end
  end
end
