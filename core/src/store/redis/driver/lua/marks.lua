-- The marks that a key passes on the way to its limit, and the records of the keys that have.
--
-- Past a fifth of the limit, the marks are the multiples of a step in the counter's running total.
-- The step is a power of two, and at most a quarter of what remains. A change of step is a mark too,
-- so what was added since the last mark is always less than the present step.
local floor, frexp = math.floor, math.frexp

-- The step between marks at this use, or zero up to a fifth of the burst.
local function step_of(used, burst)
  if used * 5 <= burst then return 0 end
  if burst - used < 8 then return 1 end
  local _, exponent = frexp(burst - used)
  return 2 ^ (exponent - 3)
end

-- `used` and `step` are those after the total went from `before` to `total`.
local function passes_mark(used, step, before, total, burst)
  return total ~= before and (step ~= step_of(used - total + before, burst)
    or step > 0 and (before == 0 or floor(total / step) ~= floor(before / step)))
end

-- A page is a hash of records, with one field of the same size for its own expiry and its sweep: when
-- that is next due, and how far it has come.
local HEADING, RECORD = '!!!!!!!!!!!!!!!!!', '<ddddddd'
local page_expiries = {}

-- A sweep goes on a step at a time, so that Redis is never held up for long. Each record that is
-- written earns part of a step, enough for sweeps to keep ahead of the writing.
local SWEEP_STEP, EARNED_BY_WRITING = 48, 2
local sweep_earned = SWEEP_STEP

-- Returns the next cursor.
local function sweep(page, cursor, now)
  local found = try('HSCAN', page, text(cursor), 'COUNT', text(SWEEP_STEP))
  local fields, lapsed = found[2] or {}, {}
  for i = 1, #fields, 2 do
    local record = fields[i + 1]
    if fields[i] ~= HEADING and (#record ~= 56 or unpack('<d', record, 49) <= now) then lapsed[#lapsed + 1] = fields[i] end
  end
  if #lapsed > 0 then call('HDEL', page, _G.unpack(lapsed, 1, min(#lapsed, 1000))) end
  return tonumber(found[1]) or 0
end

local function drop_field(page, field) try('HDEL', page, field) end

local function write_record(page, field, record, lapses, now, window)
  call('HSET', page, field, record)
  sweep_earned = sweep_earned + EARNED_BY_WRITING
  local may_sweep = sweep_earned >= SWEEP_STEP
  if (page_expiries[page] or 0) >= lapses and not may_sweep then return end
  on_failure(drop_field, page, field)
  local period, heading = min(max(window, 10000000), 3600000000), call('HGET', page, HEADING)
  local expires, sweep_at, cursor = 0, now + period, 0
  if heading and #heading == 56 then expires, sweep_at, cursor = unpack('<ddd', heading) end
  local sweeps = may_sweep and (now >= sweep_at or sweep_at > now + 2 * period)
  if may_sweep then sweep_earned = sweeps and 0 or SWEEP_STEP - 8 * EARNED_BY_WRITING end
  if sweeps then
    cursor = sweep(page, cursor, now)
    if cursor == 0 then sweep_at = now + period end
  end
  if expires < lapses then
    expires = lapses + period
    call('PEXPIRE', page, text(ceil((expires - now) / 1000) + 60000))
  elseif not sweeps then
    page_expiries[page] = expires
    return
  end
  call('HSET', page, HEADING, pack(RECORD, expires, sweep_at, cursor, 0, 0, 0, 0))
  page_expiries[page] = expires
end
