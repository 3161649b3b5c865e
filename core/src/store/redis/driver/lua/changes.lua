-- The rest of batch.lua: applies the entries that are not plain, from the one at `position` on.
local key, key_before, credit, tombstone, unpaid
-- One table serves every bucket.
local scratch, refunded = {}, 0

-- `change_bucket`, `change_window` and `change_calendar_month` each return the usage, the running
-- total after and before, when the counter expires, and whether its rate of draining or its end has
-- changed.
local function change_bucket()
  local at, cost, count, fraction = min(at + shift, latest), cost, count, extra
  local bucket = load_bucket(scratch, key, at, base, window)
  -- Cost that was admitted at another limit cannot be drained at the bucket's.
  local is_timely = change == ADD and bucket.limit == limit
  if not is_timely then drain(bucket, at, window) end
  if change == ADD or change == ADD_LATE or change == SWITCH or change == RESTORE and bucket.used == 0 then
    switch_bucket(bucket, limit, own)
  end
  if change == ADD or change == ADD_LATE then
    local most = change == ADD and MAX_USED or 2 * burst
    bucket.used, bucket.fraction = with_cost(bucket.used, bucket.fraction, bucket.at, at, not is_timely, most)
    bucket.at, bucket.added = max(bucket.at, at), bucket.added + cost
  elseif change == RESTORE then
    bucket.used, bucket.fraction = greater(bucket.used, bucket.fraction, count, fraction)
  elseif change == REFUND then
    refunded = min(cost, bucket.used)
    add_to_bucket(bucket, -refunded)
  elseif change == UNDO then
    count, fraction = drained(count, fraction, bucket.at - at, bucket.limit, window)
    if count <= cost then
      cost, bucket.fraction = count, bucket.fraction - fraction
      if bucket.fraction < 0 then cost, bucket.fraction = cost - 1, bucket.fraction + window end
    end
    add_to_bucket(bucket, -min(cost, bucket.used))
  elseif change == RESET then
    add_to_bucket(bucket, -bucket.used)
    bucket.held = 0
    for _, lease in pairs(bucket.leases or {}) do lease.amount, lease.changed = 0, true end
  end
  local before = bucket.total
  local is_changed = change ~= READ and (change ~= SWITCH or bucket.has_switched)
  if bucket.is_rewound or is_changed and (bucket.expires > 0 or bucket.used > 0 or bucket.added > 0) then
    save_bucket(key, bucket, now + shift, window, slack)
  end
  return bucket.at - shift, bucket.used + bucket.held, bucket.fraction, bucket.total, before, bucket.expires - shift, bucket.has_switched
end

-- What the entry adds to a window's count. `wanted` is the count that a restore brings.
local function amount_for(stored, wanted)
  if change == REFUND then refunded = min(cost, stored) end
  return change == REFUND and -refunded or change == RESET and -stored
    or change == RESTORE and max(wanted - stored, 0) or 0
end

local function change_window()
  local life = ceil((ends + slack - now) / 1000)
  local previous = key_before and count_of(key_before) or 0
  if key_before and (change == RESET or change == RESTORE) then
    previous = add_to_window(key_before, amount_for(previous, extra), ceil((ends - length + slack - now) / 1000))
  end
  local total = change ~= ADD and count_of(key)
  local amount = total and amount_for(total, count) or cost
  if amount ~= 0 then total = add_to_window(key, amount, life) end
  return at, total, previous, total, total - amount, ends + slack, false
end

local function change_calendar_month()
  local month = load_month(key, at, ends, now)
  -- An entry for a month that has lapsed changes nothing, unless it is the clock that went back.
  if month.is_ahead and month.at <= latest and change ~= RESET then
    change = READ
    return month.at, month.count, 0, month.count, month.count, ends + slack, false
  end
  local amount = change == ADD and cost or amount_for(month.count, count)
  local total = change_month(key, month, amount, change == ADD or change == SWITCH, at, ends, now, slack)
  return at, total, 0, total, month.count, ends + slack, month.has_moved
end

local function apply()
  -- A node that has yet to hear of a reset must not restore what it knew before that.
  if change == RESTORE and count_of(tombstone) > 0 then change = READ end
  if change == RESET and add_to_window(tombstone, 1, memory) > 1 then call('PEXPIRE', tombstone, text(memory)) end
  local offsets = change == OFFSET
  if offsets then
    cost = min(cost, count_of(unpaid))
    change = cost > 0 and REFUND or READ
  end
  local change_counter = kind == BUCKET and change_bucket or kind == MONTH and change_calendar_month or change_window
  refunded = 0
  local at, used, extra, total, before, expires, has_moved = change_counter()
  if offsets then
    add_to_window(unpaid, -refunded, 1)
  elseif change == REFUND and refunded < cost then
    add_to_window(unpaid, cost - refunded, 1)
    call('PEXPIRE', unpaid, UNPAID_LASTS)
  end
  -- Last, as these cannot be undone.
  if change == RESET and credit then call('PEXPIRE', credit, '0') end
  if change == RESET then drop_records() end
  return at, used, extra, total, before, expires, has_moved
end

local function next_key(is_there)
  if not is_there then return false end
  last_key = last_key + 1
  return KEYS[last_key]
end

-- Applies and reports any entry.
local function apply_entry(position)
  read_entry(position)
  local wanted, place = change, ',' .. earlier + ceil(position / ENTRY_BYTES) .. ','
  key, key_before, credit = next_key(true), next_key(kind == SLIDING), next_key(change == RESET and kind ~= BUCKET)
  tombstone, unpaid = next_key(change == RESET or change == RESTORE), next_key(change == REFUND or change == OFFSET)
  local note = next_key(own > 0)
  if repeated then change = READ end
  local at, used, extra, total, before, expires, has_moved = nil, failure
  if not (repeated and failed:find(place, 1, true)) then at, used, extra, total, before, expires, has_moved = atomically(apply) end
  if not at then
    if not repeated then failed, failure = failed .. place, used end
    reply[#reply + 1] = used
    return report(0, 0, 0, 0, HAS_FAILED)
  end
  local is_short = wanted == REFUND and (repeated and used == 0 or change == REFUND and refunded < cost)
  if note and change ~= READ and ends > now then note_rate(note, limit, burst, own, total, ends, expires - now) end
  local is_news = record(wanted, at, used, extra, total, before, expires, has_moved)
  report(at, used, extra, total, (is_news and IS_NEWS or 0) + (is_short and IS_SHORT or 0))
end

while position do
  apply_entry(position)
  position = add_plain_entries(position + ENTRY_BYTES)
end
if writes == 1 and failure and not repeated then
  call('SET', KEYS[1], text(sequence) .. failed .. ' ' .. failure, 'PX', text(memory))
end
return full_reply()
