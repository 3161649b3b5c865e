local call, pack, unpack, KEY = redis.call, struct.pack, struct.unpack, KEYS[1]

-- In Unix microseconds. Some hosted services refuse TIME in a script; ARGV[1] is the caller's time.
local time = redis.pcall('TIME')
local now = time.err and tonumber(ARGV[1]) or time[1] * 1000000 + time[2]

