-- The arithmetic of every script that counts.
-- Lua's numbers are exact to 2^53, and every value here is a whole number below that.
local BUCKET, FIXED, SLIDING, MONTH = 0, 1, 2, 3
local MAX_USED, MAX_COUNT = 2 ^ 35, 2 ^ 32 - 1
-- How far a caller's time can be from Redis's, and the least that shows a clock to have stepped back.
local CLOCK_ERROR, LEAST_STEP = 50000, 200000

-- The quotient and remainder of a * b / m, for m < 2^45 and b < 2^36.
local function muldiv(a, b, m)
  local product = a * b
  if product < 2 ^ 52 then
    local rest = product % m
    return (product - rest) / m, rest
  end
  local low = math.fmod(a, m)
  local quotient, rest = 0, 0
  for shift = 30, 0, -6 do
    local sum = rest * 64 + low * (math.floor(b / 2 ^ shift) % 64)
    rest = sum % m
    quotient = quotient * 64 + (sum - rest) / m
  end
  return (a - low) / m * b + quotient, rest
end

-- A bucket's use is `used - fraction / window`. Returns what is left of it after some time.
local function drained(used, fraction, time, limit, window)
  if time <= 0 or used == 0 then return used, fraction end
  local whole, more = muldiv(time, limit, window)
  fraction = fraction + more
  if fraction >= window then whole, fraction = whole + 1, fraction - window end
  if whole >= used then return 0, 0 end
  return used - whole, fraction
end

-- A bucket's key lives until it has drained, and for a half to a whole `slack` more. Returns the expiry
-- that it has, if that will do.
local function expiry_for(used, limit, quiet_from, expires, window, slack)
  local draining = used * window / (limit > 0 and limit or 1)
  local empty_at = quiet_from + (draining < 2 ^ 48 and draining or 2 ^ 48)
  return expires < empty_at + slack / 2 and math.ceil(empty_at + slack) or expires
end
