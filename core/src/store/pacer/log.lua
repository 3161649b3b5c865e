-- Appends an entry to a key's log, and returns what the caller has yet to read: the number of the
-- snapshot's last entry, that of the new entry, the snapshot if the caller needs it, and entries.
-- Each entry starts with its time. The caller may bring a snapshot, as of its cursor.
local cursor, cursor_time, entry, keep_ms, snapshot = tonumber(ARGV[2]), ARGV[3], ARGV[4], ARGV[5], ARGV[6]

local header = call('HGET', KEY, '!')
local base, last, latest = 0, 0, 0
if header then base, last, latest = unpack('<ddd', header) end
if time.err then now = math.max(now, latest) end

local known = call('HGET', KEY, cursor)
local reply = { 0, last + 1, false }
if not known or known:sub(1, 8) ~= cursor_time then
  cursor, reply[3] = base, call('HGET', KEY, 'snapshot') or ''
elseif snapshot ~= '' then
  call('HSET', KEY, 'snapshot', snapshot)
  for number = base, cursor - 1 do call('HDEL', KEY, number) end
  base = cursor
end
reply[1] = base

call('HSET', KEY, last + 1, pack('<d', now) .. entry, '!', pack('<ddd', base, last + 1, now))
if call('PTTL', KEY) < tonumber(keep_ms) then call('PEXPIRE', KEY, keep_ms) end
for number = cursor + 1, last + 1 do reply[#reply + 1] = call('HGET', KEY, number) or '' end
return reply
