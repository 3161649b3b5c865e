-- Carries out orders on a limiter's controls, reads the records after a cursor, and keeps a report for
-- `top`. A call that fails has changed nothing. KEYS: as named below, and the reports of this minute
-- and the last. ARGV: the numbers, the node, the notice to post of any change, the report's field, its
-- value for each of those minutes, and then the orders.
--
-- A record is under its number, and a change gives it the next. Its first 17 bytes, its kind and
-- subject, are a field too, which has that number.
local CONTROLS, NEWS, LAST_POST = KEYS[1], KEYS[2], KEYS[3]
local now, reads, known_era, after = unpack('<dddd', ARGV[1])
local LOOK, EXTEND, BAN, LIFT, RESTORE = 0, 2, 3, 4, 5
local MOST, PAGE, GRACE, CLOCK_ERROR = 250000, 2048, 60000000, 1000000
-- By a block's cause, so that neither bans nor an application can leave an operator no room.
local MOST_BY_CAUSE = { ['\0'] = 200000, ['\1'] = 150000 }
-- A history of bans lasts a day, and must leave room for the bans themselves.
local HISTORY, MOST_HISTORIES = 6, 100000

local heading = call('HGET', CONTROLS, '!')
local era, first, last, count, swept = (heading or ''):match('^(%d+) (%d+) (%d+) (%d+) (%d+)$')
era, first, last = tonumber(era) or 0, tonumber(first) or 1, tonumber(last) or 0
count, swept = tonumber(count) or 0, tonumber(swept) or 0
if first > last + 1 or last - first > 100 * MOST or last > 2 ^ 50 then era, first, last = 0, 1, 0 end

local function record_at(number) return call('HGET', CONTROLS, text(number)) end

-- When it ends, until when it is kept, and when it was ordered. A damaged one has lapsed.
local function times_of(record)
  if #record < 41 then return 0, 0, 0 end
  return unpack('<ddd', record, 18)
end

local function find(id)
  local number = era > 0 and call('HGET', CONTROLS, id)
  local record = number and call('HGET', CONTROLS, number)
  return record and record:sub(1, 17) == id and record, number
end

local function append(record, former_number)
  last = last + 1
  put(CONTROLS, text(last), record, false)
  put(CONTROLS, record:sub(1, 17), text(last), former_number)
end

-- Deletes lapsed records, and moves the oldest to the end while most numbers are unused, so that a
-- new reader has little to pass over.
local function tidy(steps)
  for _ = 1, math.min(steps, last - first + 1) do
    swept = swept >= first and swept < last and swept + 1 or first
    local record = record_at(swept)
    if record and not (select(2, times_of(record)) > now) then
      put(CONTROLS, text(swept), false, record)
      local id = record:sub(1, 17)
      if call('HGET', CONTROLS, id) == text(swept) then put(CONTROLS, id, false, text(swept)) end
      count = math.max(count - 1, 0)
    end
  end
  for _ = 1, math.min(steps, last - first + 1) do
    local record = record_at(first)
    if record then
      if last - first < 2 * count + PAGE then return end
      put(CONTROLS, text(first), false, record)
      append(record, text(first))
    end
    first = first + 1
  end
end

local kept_until = 0

-- Returns the record that then stands, '' for none, or the cause in a table.
local function carry_out(order)
  local action, age = unpack('<dd', order)
  local id, ends, detail = order:sub(17, 33), unpack('<d', order, 34), order:sub(58)
  local former, number = find(id)
  local former_ends, keep, ordered = times_of(former or '')
  local is_needless = action == LOOK or ends <= now and (action ~= LIFT or former_ends <= now)
    or action == EXTEND and former_ends >= ends or action == RESTORE and former
    or action == BAN and (former_ends == 0 and ordered or former_ends) > now - age
    or (action == LIFT or action == EXTEND and former_ends == 0) and age > 0 and ordered > now - age + CLOCK_ERROR
  if is_needless then return former or '' end
  if kept_until == 0 then
    if era == 0 then
      call('PEXPIRE', CONTROLS, '0')
      era, count, heading = math.max(now, known_era + 1), 0, false
    end
    tidy(64 + 4 * (#ARGV - 6))
    former, number = find(id)
  end
  kept_until = math.max(kept_until, now + GRACE)
  local most = action ~= LIFT and (id:byte() == 0 and MOST_BY_CAUSE[detail] or id:byte() == HISTORY and MOST_HISTORIES) or MOST
  if not former and count >= most then
    return { 'the store already has ' .. text(most) .. ' blocks, bans and overrides for this limiter' }
  end
  -- A node that heard of the former one must be able to hear of this for as long as that lasts.
  keep = math.max(keep < 2 ^ 53 and keep or 0, ends + GRACE, now + GRACE)
  -- Not the time of writing, or an order would overtake those that were held up behind it.
  ordered = math.min(math.max(now - age, ordered), now)
  local record = id .. pack('<ddd', action == LIFT and 0 or ends, keep, ordered) .. detail
  if former then put(CONTROLS, number, false, former) else count = count + 1 end
  append(record, number)
  kept_until = math.max(kept_until, keep)
  return record
end

local reply, cause = atomically(function()
  local outcomes, changes = {}, {}
  for i = 7, #ARGV do outcomes[i - 6] = carry_out(ARGV[i]) end
  if era ~= known_era or after > last then after = 0 end
  after = math.max(after, first - 1)
  local stop = reads == 1 and math.min(after + PAGE, last) or after
  for number = after + 1, stop do changes[#changes + 1] = record_at(number) or nil end
  if kept_until > 0 then
    put(CONTROLS, '!', table.concat({ text(era), text(first), text(last), text(count), text(swept) }, ' '), heading)
    prolong(CONTROLS, math.ceil((kept_until - now) / 1000))
    post(NEWS, LAST_POST, ARGV[2], ARGV[3])
  end
  return { pack('<ddd', era, stop, stop < last and 1 or 0), outcomes, changes }
end)
if not reply then error(cause:gsub('^ERR ', ''), 0) end
-- A report is worth no failure, and the next one replaces it.
for i = 4, 5 do
  if ARGV[i + 1] ~= '' and type(try('HSET', KEYS[i], ARGV[4], ARGV[i + 1])) == 'number' then
    if type(try('PEXPIRE', KEYS[i], '3660000')) ~= 'number' then try('HDEL', KEYS[i], ARGV[4]) end
  end
end
return reply
