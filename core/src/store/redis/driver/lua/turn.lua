-- Books time for bulk work, after all that is booked already, and returns the milliseconds until that
-- has passed. The key's time to live is the booking. ARGV: the milliseconds to book.
-- A longer wait is left from before the clock stepped back.
local LONGEST = 60000
local wait = math.min(math.max(redis.call('PTTL', KEYS[1]), 0) + ARGV[1], LONGEST)
-- A Redis that is full must still be read.
redis.pcall('SET', KEYS[1], '', 'PX', string.format('%.0f', wait))
return wait
