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

-- The entry being applied. It is in locals, because making a table costs as much as a command.
local change, at, age, cost, count, extra, limit, burst, own, ends, length, digest
local near_page, full_page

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

local function drop_records()
  try('HDEL', near_page, digest .. '0', digest .. '1')
  try('HDEL', full_page, digest .. '0', digest .. '1')
end

-- Whether the last entry changed a sliding window that is over, which the next one's use includes.
local follows_late = false

local function in_use_of(at, used, extra)
  return kind == SLIDING and extra > 0 and used + muldiv(ends - at, min(extra, MAX_COUNT), length) or used
end

-- Records the key if it has passed a mark, and returns whether the fleet should hear of the entry.
-- `wanted` is the change that was sent, which a repeat has not made again.
local function record(wanted, at, used, extra, total, before, expires, has_moved)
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

-- `numbers` starts with room for one report.
local reply, numbers, reported, last_key = { epoch, '' }, { 0, 0, 0, 0, 0 }, 0, 3
-- The section in hand, the place of its first page among the keys, and how many entries came before it.
local entries, first_page, earlier = '', nil, 0

local function read_entry(position)
  local tag
  at, age, count, extra, change, own, tag, cost, burst, ends, length, limit, digest = unpack('<ddddBBBdddddc16', entries, position + 8)
  near_page, full_page = KEYS[first_page + 2 * tag + 1], KEYS[first_page + 2 * tag + 2]
end

local function report(at, used, extra, total, flags)
  local numbers, last = numbers, reported
  numbers[last + 1], numbers[last + 2], numbers[last + 3], numbers[last + 4], numbers[last + 5] = -flags, at, used, extra, total
  reported = last + 5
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

-- Adds the plain entries from this position on, through as many sections as it takes to reach one
-- that is not. Returns that entry's position, or nil at the end of the batch.
local section, plain_burst, plain_ends = 2, nil, nil
local function add_plain_entries(position)
  while true do
    if not repeated then
      position = (kind == BUCKET and add_to_plain_buckets or add_to_plain_windows)(position, plain_burst, plain_ends)
    end
    if position and position <= #entries then return position end
    section, earlier = section + 1, earlier + floor(#entries / ENTRY_BYTES)
    entries, first_page, follows_late = ARGV[section], last_key, false
    if not entries then return nil end
    local tags
    now, stepped_back, kind, base, window, slack, plain_burst, plain_ends, tags, position = unpack('<ddddddddd', entries)
    last_key = last_key + 2 * tags
    if (kind == BUCKET or kind == MONTH) and follows_store == 1 then read_clock(now, stepped_back) end
  end
end

local function full_reply()
  -- Lua passes at most some 8,000 values to a function.
  for first = 1, reported, 4000 do
    local last = min(first + 3999, reported)
    reply[2] = reply[2] .. pack('<' .. ('d'):rep(last - first + 1), _G.unpack(numbers, first, last))
  end
  return reply
end

-- Making functions is much of a small batch's time, so those for other entries come after this.
local position = add_plain_entries(1)
if not position then return full_reply() end
