-- Notes that the process ARGV[2] has the pacer, and returns how many do.
local LIFE_MS = 5000

call('HSET', KEY, ARGV[2], pack('<d', now + LIFE_MS * 1000))
call('PEXPIRE', KEY, LIFE_MS)
local fields, count = call('HGETALL', KEY), 0
for at = 1, #fields, 2 do
  if unpack('<d', fields[at + 1]) > now then count = count + 1 else call('HDEL', KEY, fields[at]) end
end
return count
