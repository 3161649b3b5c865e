-- Reading and writing counters, for changes.lua and ask.lua.

local function whole(stored, pattern)
  return stored:find(pattern) and tonumber(stored) or error('the counter is not a whole number', 0)
end

local function count_of(key)
  local stored = call('GET', key)
  return stored and whole(stored, '^%d+$') or 0
end

-- Changes a window's counter, and returns its count. `life` is in milliseconds.
local function add_to_window(key, amount, life)
  if amount == 0 then return count_of(key) end
  local count = call('INCRBY', key, text(amount))
  on_failure(undo_increment, key, amount)
  if count == amount then call('PEXPIRE', key, text(max(life, 1))) end
  return count
end

local function drain(bucket, to, window)
  if to <= bucket.at then return end
  bucket.used, bucket.fraction = drained(bucket.used, bucket.fraction, to - bucket.at, bucket.limit, window)
  bucket.at = to
end

local function add_to_bucket(bucket, amount)
  local used = bucket.used + amount
  bucket.added, bucket.used = bucket.added + amount, used < MAX_USED and used or MAX_USED
  if used == 0 then bucket.fraction = 0 end
end

-- From now on the bucket drains at this limit. `own` is zero unless that came from `with_rate`.
local function switch_bucket(bucket, limit, own)
  bucket.has_switched = bucket.limit ~= limit or bucket.is_own ~= (own > 0)
  bucket.limit, bucket.is_own = limit, own > 0
end

-- Moves a bucket that was written before the clock stepped back to the present time. It must then be saved.
local function rewind(bucket)
  bucket.is_rewound = bucket.at > latest + LEAST_STEP
  if not bucket.is_rewound then return end
  local by = min(max(step, bucket.at - latest), bucket.at)
  bucket.at, bucket.expires = bucket.at - by, 1
  for _, lease in pairs(bucket.leases or {}) do lease.ends, lease.changed = max(lease.ends - by, 0), true end
end

-- It drains at the limit that it has stored, or else at `base`. A lease that ended by `now` counts
-- as spent at its end.
local function load_bucket(bucket, key, now, base, window)
  bucket.limit, bucket.is_own, bucket.has_switched = base, false, false
  bucket.total, bucket.added, bucket.held, bucket.leases = 0, 0, 0, false
  bucket.fraction, bucket.at, bucket.expires = 0, 0, 0
  local fields, gone = call('HGETALL', key), 0
  for i = 1, #fields, 2 do
    local field, value = fields[i], fields[i + 1]
    if field == 'n' then
      bucket.total = whole(value, '^%-?%d+$')
    elseif field == 'd' then
      gone, bucket.fraction, bucket.at, bucket.expires = unpack('<dddd', value)
      if #value > 32 then bucket.limit, bucket.is_own = unpack('<d', value, 33), true end
    else
      local amount, ends, number = unpack('<ddd', value)
      bucket.leases = bucket.leases or {}
      bucket.leases[field] = { amount = amount, ends = ends, number = number }
    end
  end
  bucket.fields, bucket.used = fields, bucket.total > gone and bucket.total - gone or 0
  rewind(bucket)
  if bucket.leases then
    local ended = {}
    for _, lease in pairs(bucket.leases) do
      if lease.ends <= now then ended[#ended + 1] = lease else bucket.held = bucket.held + lease.amount end
    end
    table.sort(ended, function(a, b) return a.ends < b.ends end)
    for _, lease in ipairs(ended) do
      drain(bucket, lease.ends, window)
      add_to_bucket(bucket, lease.amount)
      lease.amount, lease.changed = 0, true
    end
  end
  return bucket
end

local function save_bucket(key, bucket, now, window, slack)
  local added, limit = bucket.added, bucket.limit
  if bucket.total > 2 ^ 50 then added = bucket.used - bucket.total end
  if added ~= 0 then
    bucket.total = call('HINCRBY', key, 'n', text(added))
    on_failure(undo_increment, key, added, 'n')
  end
  local quiet_from = bucket.at > now and bucket.at or now
  if bucket.leases then
    for _, lease in pairs(bucket.leases) do
      if lease.amount > 0 then quiet_from = max(quiet_from, lease.ends) end
    end
  end
  local expiry = expiry_for(bucket.used + bucket.held, limit, quiet_from, bucket.expires, window, slack)
  local extends = expiry ~= bucket.expires
  bucket.expires = expiry
  local layout = bucket.is_own and '<ddddd' or '<dddd'
  call('HSET', key, 'd', pack(layout, bucket.total - bucket.used, bucket.fraction, bucket.at, bucket.expires, limit))
  on_failure(restore_fields, key, bucket.fields, 'n')
  if bucket.leases then
    for field, lease in pairs(bucket.leases) do
      if lease.changed and lease.amount > 0 then
        call('HSET', key, field, pack('<ddd', lease.amount, lease.ends, lease.number))
      elseif lease.changed then
        call('HDEL', key, field)
      end
    end
  end
  if extends then call('PEXPIRE', key, text(ceil((bucket.expires - now) / 1000))) end
end

-- Notes, for `status`, the rate from `with_rate` that judged a counter which had reached `total`.
-- No answer depends on it, so a failure is ignored. `lasts` is in microseconds.
local function note_rate(key, limit, burst, own, total, ends, lasts)
  if lasts > 0 then try('SET', key, pack('<ddddd', limit, burst, own, total, ends), 'PX', text(ceil(lasts / 1000))) end
end
