-- Reads pages of records from a cursor in the first, until it has enough for one call. Returns the
-- records, the number of pages read whole, and the cursor in the next. A damaged page or record reads
-- as empty. KEYS: the pages. ARGV: the cursor, and how many records are enough.
local cursor, enough = ARGV[1], tonumber(ARGV[2])
local parts, records, page, step = {}, 0, 1, string.format('%.0f', enough / 2)
while page <= #KEYS and records < enough do
  local found = redis.pcall('HSCAN', KEYS[page], cursor, 'COUNT', step)
  if found.err and not found.err:find('WRONGTYPE') then return found end
  local fields = found[2] or {}
  for at = 1, #fields, 2 do
    if #fields[at] ~= 17 or #fields[at + 1] ~= 56 then fields[at], fields[at + 1] = '', '' end
  end
  parts[#parts + 1], cursor = table.concat(fields), found[1] or '0'
  -- A step through a page that was once far larger takes time, however little it finds.
  records = records + (cursor == '0' and #fields / 2 or math.max(#fields / 2, enough / 2))
  if cursor == '0' then page = page + 1 end
end
return { table.concat(parts), page - 1, cursor }
