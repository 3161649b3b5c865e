-- Appends an operator's change to the log. ARGV: the most entries to keep, and the entry.
local YEAR_AND_MORE = '34560000000'
redis.call('XADD', KEYS[1], 'MAXLEN', ARGV[1], '*', 'change', ARGV[2])
return redis.call('PEXPIRE', KEYS[1], YEAR_AND_MORE)
