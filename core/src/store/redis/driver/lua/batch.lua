-- Applies a batch of changes, once, reports each counter, and records the keys that pass a mark.
-- KEYS: the sequence number, the epoch, one that is not used, and then for each section the two
-- pages of each of its tags, and for each of its entries the counter. That is followed, for a
-- sliding window, by the window before; for a window's reset, by its credit; for a reset or a
-- restore, by the reset's tombstone; for a refund or an offset, by what is unpaid; for a rate from
-- `with_rate`, by its note. ARGV: the header, an epoch to use if there is none, and a section of
-- entries for each rate. Returns the epoch, a report of each entry as packing.rs reads it, and the
-- cause of each that failed.
local READ, ADD, ADD_LATE, REFUND, RESET, RESTORE, UNDO, SWITCH, OFFSET = 0, 1, 2, 3, 4, 5, 6, 7, 8
local IS_NEWS, IS_SHORT, HAS_FAILED = 1, 2, 4
local UNPAID_LASTS, ENTRY_BYTES, type = '5000', 99, type
local sequence, writes, memory, follows_store = unpack('<dddd', ARGV[1])
local now, stepped_back, kind, base, window, slack

local epoch = call('GET', KEYS[2])
if epoch and writes == 0 then
  call('PEXPIRE', KEYS[2], '86400000')
else
  -- A Redis that is full refuses SET, and with it the whole batch, only as a script's first write.
  epoch = epoch or ARGV[2]
  call('SET', KEYS[2], epoch, 'PX', '86400000')
end

-- The record is the last sequence number and, if entries failed, their places and a cause. From
-- here on only an entry can fail, and a repeat is told of it again.
local repeated, failed, failure = false, '', nil
if writes == 1 then
  local fence, last, places, cause = (call('GET', KEYS[1]) or '0'):match('^(!?)(%d*)([,%d]*) ?(.*)$')
  repeated = sequence <= (tonumber(last) or 0)
  -- See fence.lua.
  if fence == '!' and not repeated then return tonumber(last) or 0 end
  if sequence == tonumber(last) then failed, failure = places, cause end
  if not repeated then call('SET', KEYS[1], text(sequence), 'PX', text(memory)) end
end

-- The greater of two uses of a bucket.
local function greater(used, fraction, other, its_fraction)
  if other > used or other == used and its_fraction < fraction then return other, its_fraction end
  return used, fraction
end

-- The entry being applied. It is in locals, and one table serves every bucket, because making a
-- table costs as much as a command.
local change, at, age, cost, count, extra, limit, burst, own, ends, length, digest
local key, key_before, credit, tombstone, unpaid, note, near_page, full_page
local scratch, refunded = {}, 0

-- A bucket's use, which held at `since`, with the entry's cost on top as it stands at `at` or `since`,
-- whichever is later. Cost that is late adds only what the node saw left of it.
local function with_cost(used, fraction, since, at, is_late, most)
  if not is_late then
    local began = at - age > since and at - age or since
    used, fraction = drained(used, fraction, began - since, limit, window)
    used, fraction = drained(used + cost < MAX_USED and used + cost or MAX_USED, fraction, at - began, limit, window)
    return greater(used, fraction, count, extra)
  end
  used, fraction = drained(used, fraction, at - since, limit, window)
  local sum, rest = drained(count, extra, since - at, limit, window)
  sum, rest = sum + used, rest + fraction
  if rest >= window then sum, rest = sum - 1, rest - window end
  if sum > most then sum, rest = most, 0 end
  return greater(used, fraction, sum, rest)
end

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

local function drop_records()
  try('HDEL', near_page, digest .. '0', digest .. '1')
  try('HDEL', full_page, digest .. '0', digest .. '1')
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

-- Whether the last entry changed a sliding window that is over, which the next one's use includes.
local follows_late = false

local function in_use_of(at, used, extra)
  return kind == SLIDING and extra > 0 and used + muldiv(ends - at, min(extra, MAX_COUNT), length) or used
end

-- Records the key if it has passed a mark, and returns whether the fleet should hear of the entry.
-- `wanted` is the change that was sent, which a repeat has not made again.
local function record(wanted, at, used, extra, total, before, expires, has_moved)
  if note and change ~= READ and ends > now then note_rate(note, limit, burst, own, total, ends, expires - now) end
  local in_use = in_use_of(at, used, extra)
  local step, is_news = step_of(in_use, burst), wanted == RESET
  if is_news or ends <= now then
    follows_late = kind == SLIDING and not is_news and wanted ~= READ
    return is_news
  elseif repeated then
    is_news = wanted == REFUND or wanted == UNDO or wanted == OFFSET or step > 0 and (wanted ~= READ or follows_late)
  elseif step > 0 and (has_moved or follows_late or change == RESTORE) or passes_mark(in_use, step, before, total, burst) then
    is_news = true
    local lapses = kind == BUCKET and at + min(used * window / max(limit, 1), 2 ^ 48) or kind == SLIDING and expires or ends
    -- A window has a field of its own, so that a batch that was held up cannot overwrite the next's.
    local field = digest .. ((kind == BUCKET or kind == MONTH or floor(ends / window) % 2 == 0) and '0' or '1')
    -- The count stands even if this fails.
    local is_full = in_use >= burst
    atomically(write_record, is_full and full_page or near_page, field, pack(RECORD, at, used, extra, limit, burst, own, lapses), lapses, now, window)
    try('HDEL', is_full and near_page or full_page, field)
  elseif change == SWITCH and step == 0 then
    -- A node refused a key that is far from its limit, so a record may have outlived its count.
    drop_records()
  end
  follows_late = false
  return is_news
end

local reply, numbers, reported, last_key = { epoch, '' }, {}, 0, 3
-- The section in hand, the place of its first page among the keys, and how many entries came before it.
local entries, first_page, earlier = nil, nil, 0

local function read_entry(position)
  local tag
  at, age, count, extra, change, own, tag, cost, burst, ends, length, limit, digest = unpack('<ddddBBBdddddc16', entries, position + 8)
  near_page, full_page, note = KEYS[first_page + 2 * tag + 1], KEYS[first_page + 2 * tag + 2], false
end

local function report(at, used, extra, total, flags)
  local numbers, last = numbers, reported
  numbers[last + 1], numbers[last + 2], numbers[last + 3], numbers[last + 4], numbers[last + 5] = -flags, at, used, extra, total
  reported = last + 5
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
  note = next_key(own > 0)
  if repeated then change = READ end
  local at, used, extra, total, before, expires, has_moved = nil, failure
  if not (repeated and failed:find(place, 1, true)) then at, used, extra, total, before, expires, has_moved = atomically(apply) end
  if not at then
    if not repeated then failed, failure = failed .. place, used end
    reply[#reply + 1] = used
    return report(0, 0, 0, 0, HAS_FAILED)
  end
  local is_short = wanted == REFUND and (repeated and used == 0 or change == REFUND and refunded < cost)
  local is_news = record(wanted, at, used, extra, total, before, expires, has_moved)
  report(at, used, extra, total, (is_news and IS_NEWS or 0) + (is_short and IS_SHORT or 0))
end

-- Nearly every entry is *plain*: cost for the present window, under the limiter's own rate. The next two
-- functions add a run of them with no journal and no table. Each stops at an entry that is not plain or
-- that fails, with that entry's counter unchanged, and returns its position.
local function add_to_plain_windows(first, plain_burst, plain_ends)
  local KEYS, entries, numbers, texts, try, unpack = KEYS, entries, numbers, texts, try, unpack
  local is_sliding, life = kind == SLIDING, nil
  for position = first, #entries, ENTRY_BYTES do
    local cost, key, previous = unpack('<d', entries, position), KEYS[last_key + 1], 0
    if cost == 0 then return position end
    local stored = is_sliding and try('GET', KEYS[last_key + 2])
    if stored then
      previous = not stored.err and stored:find('^%d+$') and tonumber(stored)
      if not previous then return position end
    end
    local total = try('INCRBY', key, texts[cost] or text(cost))
    if total == cost then
      life = life or text(ceil((plain_ends + slack - now) / 1000))
      if try('PEXPIRE', key, life) ~= 1 then
        undo_increment(key, cost)
        return position
      end
    elseif type(total) ~= 'number' then
      return position
    end
    last_key = last_key + (is_sliding and 2 or 1)
    if previous == 0 and total > 0 and total * 5 <= plain_burst and not follows_late then
      reported = reported + 1
      numbers[reported] = total
    elseif (total + previous) * 5 <= plain_burst and not follows_late then
      report(unpack('<d', entries, position + 8), total, previous, total, 0)
    else
      read_entry(position)
      report(at, total, previous, total, record(ADD, at, total, previous, total, total - cost, ends + slack) and IS_NEWS or 0)
    end
  end
end

local function add_to_plain_buckets(first, plain_burst)
  local KEYS, entries, texts, try, unpack, now, window = KEYS, entries, texts, try, unpack, now, window
  for position = first, #entries, ENTRY_BYTES do
    cost, at, age, count, extra, change = unpack('<dddddB', entries, position)
    if cost == 0 or shift ~= 0 or at > latest then return position end
    local key = KEYS[last_key + 1]
    local fields, before, gone, fraction, since, expires = try('HGETALL', key), 0, 0, 0, 0, 0
    if fields[1] or fields.err then
      before = fields[1] == 'n' and fields[3] == 'd' and not fields[5] and #fields[4] == 32 and tonumber(fields[2])
      if not before then return position end
      gone, fraction, since, expires = unpack('<dddd', fields[4])
      if since > latest + LEAST_STEP or before > 2 ^ 50 then return position end
    end
    limit = base
    local used, fraction = with_cost(before > gone and before - gone or 0, fraction, since, at, change == ADD_LATE, 2 * plain_burst)
    local at = at > since and at or since
    local total = try('HINCRBY', key, 'n', texts[cost] or text(cost))
    if type(total) ~= 'number' then return position end
    local expiry = expiry_for(used, limit, at > now and at or now, expires, window, slack)
    if type(try('HSET', key, 'd', pack('<dddd', total - used, fraction, at, expiry))) ~= 'number'
      or expiry ~= expires and try('PEXPIRE', key, text(ceil((expiry - now) / 1000))) ~= 1 then
      restore_fields(key, fields, 'n')
      undo_increment(key, cost, 'n')
      return position
    end
    last_key = last_key + 1
    local is_near = used * 5 > plain_burst
    if is_near then read_entry(position) end
    report(at, used, fraction, total, is_near and record(change, at, used, fraction, total, before, expiry) and IS_NEWS or 0)
  end
end

for section = 3, #ARGV do
  entries, first_page, follows_late = ARGV[section], last_key, false
  local plain_burst, plain_ends, tags, position
  now, stepped_back, kind, base, window, slack, plain_burst, plain_ends, tags, position = unpack('<ddddddddd', entries)
  last_key = last_key + 2 * tags
  if (kind == BUCKET or kind == MONTH) and follows_store == 1 then read_clock(now, stepped_back) end
  local add_plain_entries = kind == BUCKET and add_to_plain_buckets or add_to_plain_windows
  while position <= #entries do
    if not repeated then position = add_plain_entries(position, plain_burst, plain_ends) end
    if not position then break end
    apply_entry(position)
    position = position + ENTRY_BYTES
  end
  earlier = earlier + floor(#entries / ENTRY_BYTES)
end
if writes == 1 and failure and not repeated then
  call('SET', KEYS[1], text(sequence) .. failed .. ' ' .. failure, 'PX', text(memory))
end
-- Lua passes at most some 8,000 values to a function.
for first = 1, reported, 4000 do
  local last = min(first + 3999, reported)
  reply[2] = reply[2] .. pack('<' .. ('d'):rep(last - first + 1), _G.unpack(numbers, first, last))
end
return reply
