-- Writes that can be taken back, because Redis does not roll back a script that fails.
local call, try, pack, unpack = redis.call, redis.pcall, struct.pack, struct.unpack

-- Every number goes to Redis through this. Some versions would write 100000000 as 1e+8.
-- Formatting costs half as much as a command, and a call has the same few numbers many times.
local texts = { '1' }
local function text(number)
  local known = texts[number]
  if not known then
    known = string.format('%.0f', number)
    texts[number] = known
  end
  return known
end

-- Four places for each write: the function that undoes it, and its arguments.
local journal, journalled = {}, 0

local function on_failure(undo, key, first, second)
  journal[journalled + 1], journal[journalled + 2] = undo, key
  journal[journalled + 3], journal[journalled + 4] = first, second or false
  journalled = journalled + 4
end

local function settle(is_done, result, ...)
  if is_done then return result, ... end
  for i = journalled - 3, 1, -4 do journal[i](journal[i + 1], journal[i + 2], journal[i + 3]) end
  return nil, type(result) == 'table' and result.err or tostring(result)
end

-- Returns what `work` returns. If it fails, undoes its writes and returns nil and the cause.
local function atomically(work, ...)
  journalled = 0
  return settle(pcall(work, ...))
end

local function undo_increment(key, amount, field)
  if field then
    if try('HINCRBY', key, field, text(-amount)) == 0 then try('HDEL', key, field) end
  elseif try('INCRBY', key, text(-amount)) == 0 then
    -- It may be new, and have no expiry yet.
    try('SET', key, '0', 'PX', '1000')
  end
end

-- `fields` is what HGETALL gave before the writes. The field `count` is left as it is.
local function restore_fields(key, fields, count)
  local stays, present = { [count] = true }, try('HGETALL', key)
  for i = 1, #fields, 2 do
    stays[fields[i]] = true
    if fields[i] ~= count then try('HSET', key, fields[i], fields[i + 1]) end
  end
  for i = 1, #present, 2 do
    if not stays[present[i]] then try('HDEL', key, present[i]) end
  end
end
