-- Ends a series of batches for good, and returns the number of the last that was applied. Whoever takes
-- over from its sender can then tell what to send again, and the sender can add nothing behind its back.
-- KEYS: the series' record, which starts with `!` once it is fenced. ARGV: how long to keep that.
local last = (redis.call('GET', KEYS[1]) or ''):match('^!?(%d+)') or '0'
redis.call('SET', KEYS[1], '!' .. last, 'PX', ARGV[1])
return last
