-- Charges a cost to all of a key's rates or to none, and settles and renews a lease.
-- KEYS: the caller's last call, then each rate's counter (for a sliding window, followed by the
-- window before; for a rate from `with_rate`, then by its note), then for a lease on a window its
-- credit, after any that the window before may still have out. ARGV: the header and the rates; for a
-- lease, its terms and its holder. A call that fails has changed nothing.
local sequence, is_retry, now, cost, charges, switches, follows_store, stepped_back, position = unpack('<dddddddd', ARGV[1])
local number, keep, give_back, want, steps, ends = 0, 0, 0, 0, 1, 0
local holder = ARGV[3]
if holder then number, keep, give_back, want, steps, ends = unpack('<dddddd', ARGV[2]) end

-- A repeat of the caller's last call gets the same answer, and an older call changes nothing.
local fits, kept, granted, repeated = 1, 1, 0, false
local last = call('GET', KEYS[1])
if last then
  local last_sequence, last_fits, last_kept, last_granted = unpack('<dddd', last)
  -- ask_quickly.lua records an admission as the ask itself.
  if #last > 32 then last_fits, last_kept, last_granted = 1, 1, 0 end
  repeated = last_sequence >= sequence
  if repeated then fits, kept, granted, charges, switches, give_back, holder = last_fits, last_kept, last_granted, 0, 0, 0, nil end
end

local rates, next_key, free, lease, returned = {}, 2, math.huge, nil, 0
while position <= #ARGV[1] do
  local kind, base, window, slack, limit, burst, own, window_ends, length, next_position = unpack('<ddddddddd', ARGV[1], position)
  local rate = {
    key = KEYS[next_key], window = window, slack = slack, limit = limit, burst = burst, own = own, ends = window_ends,
    bucket = false, month = false, note = false, count = 0, previous = 0,
  }
  position = next_position
  local used
  if kind == BUCKET then
    if follows_store == 1 and latest == math.huge then read_clock(now, stepped_back) end
    local bucket = load_bucket({}, rate.key, now + shift, base, window)
    drain(bucket, now + shift, window)
    if holder then
      bucket.leases = bucket.leases or {}
      lease = bucket.leases[holder] or { amount = 0, number = 0 }
      bucket.leases[holder] = lease
      if lease.number >= number then
        -- It was overtaken by a later ask, so its sender has stopped waiting.
        fits, kept, charges, switches, holder, lease = 0, 0, 0, 0, nil, nil
      else
        if keep > lease.amount then kept, keep = 0, 0 end
        add_to_bucket(bucket, max(lease.amount - keep - give_back, 0))
        bucket.held = bucket.held - lease.amount + keep
        lease.amount, lease.ends, lease.number, lease.changed = keep, ends + shift, number, true
      end
    end
    if switches == 1 then switch_bucket(bucket, limit, own) end
    rate.bucket, used = bucket, bucket.used + bucket.held
  else
    rate.month = kind == MONTH and load_month(rate.key, now, window_ends, now)
    rate.count = rate.month and rate.month.count or count_of(rate.key)
    -- Credit from before a reset is no longer in the count, so it is neither kept nor given back.
    if holder and keep + give_back > 0 and keep + give_back > (tonumber(call('HGET', KEYS[#KEYS], holder)) or 0) then
      kept, give_back = 0, 0
    end
    returned, give_back = give_back, min(give_back, rate.count)
    used = rate.count - give_back
    if kind == SLIDING then
      next_key = next_key + 1
      rate.previous = count_of(KEYS[next_key])
      used = used + muldiv(window_ends - now, min(rate.previous, MAX_COUNT), length)
    end
  end
  if own > 0 then next_key, rate.note = next_key + 1, KEYS[next_key + 1] end
  free = min(free, burst - used)
  rates[#rates + 1], next_key = rate, next_key + 1
end

-- The credit that other nodes may not have spent. A window has that under each one's name and a `+`.
local function unspent()
  local sum = rates[1].bucket and rates[1].bucket.held or 0
  for i = next_key, #KEYS do
    local fields = call('HGETALL', KEYS[i])
    for j = 1, #fields, 2 do
      local is_own = i == #KEYS and fields[j] == holder .. '+'
      if fields[j]:sub(-1) == '+' and not is_own then sum = sum + (tonumber(fields[j + 1]) or 0) end
    end
  end
  return sum
end

-- A refusal is 2 if the cost would fit but for credit, and otherwise 0.
if not repeated and cost > free then fits = holder and cost <= free + unspent() and 2 or 0 end
local charged = 0
if fits == 1 and charges == 1 then
  charged, granted = cost, min(want, math.floor((free - cost) / steps))
end
local writes = charged > 0 or holder

local answer, cause = atomically(function()
  local answer = pack('<ddd', fits, kept, granted)
  for i = 1, #rates do
    local rate = rates[i]
    local bucket, window = rate.bucket, rate.window
    if bucket then
      add_to_bucket(bucket, charged)
      if lease then lease.amount, bucket.held = lease.amount + granted, bucket.held + granted end
      if writes or bucket.is_rewound or bucket.has_switched and bucket.expires > 0 then
        save_bucket(rate.key, bucket, now + shift, window, rate.slack)
      end
      answer = answer .. pack('<ddd', bucket.at - shift, bucket.used + bucket.held, bucket.fraction)
    else
      local amount = writes and charged + granted - give_back or 0
      local life = ceil((rate.ends - now + rate.slack) / 1000)
      if rate.month then
        rate.count = change_month(rate.key, rate.month, amount, switches == 1, now, rate.ends, now, rate.slack)
      elseif amount ~= 0 then
        rate.count = add_to_window(rate.key, amount, life)
      end
      if holder and granted ~= returned then
        call('HINCRBY', KEYS[#KEYS], holder, text(granted - returned))
        on_failure(undo_increment, KEYS[#KEYS], granted - returned, holder)
        call('PEXPIRE', KEYS[#KEYS], text(life))
      end
      if holder then
        local held = granted + kept * keep
        local former = call('HGET', KEYS[#KEYS], holder .. '+')
        if held > 0 or former then put(KEYS[#KEYS], holder .. '+', held > 0 and text(held), former) end
      end
      answer = answer .. pack('<ddd', now, rate.count, rate.previous)
    end
  end
  -- Last, so that a retry is never given the answer of a call that failed.
  if not repeated and (writes or is_retry == 1) then
    call('SET', KEYS[1], pack('<dddd', sequence, fits, kept, granted), 'PX', '60000')
  end
  return answer
end)
if not answer then error(cause:gsub('^ERR ', ''), 0) end
for i = 1, #rates do
  local rate = rates[i]
  if rate.note and (writes or switches == 1) then
    local bucket = rate.bucket
    local lasts = bucket and bucket.expires - shift - now or rate.ends + rate.slack - now
    note_rate(rate.note, rate.limit, rate.burst, rate.own, bucket and bucket.total or rate.count, rate.ends, lasts)
  end
end
return answer
