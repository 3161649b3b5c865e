-- A node's heartbeat. It renews the node, changes its limiters' registrations, removes dead nodes,
-- and counts the nodes of each limiter. A call that fails has changed nothing. Times are in
-- milliseconds.
--
-- KEYS: as named below; SEATS is the hash of registrations. ARGV: the numbers followed by any dead
-- nodes to remove, the node, its pid and host, each changed registration's index and text, and then
-- the listings to count.
local NODES, SEATS, LISTED, LAST_POST = KEYS[1], KEYS[2], KEYS[3], KEYS[4]
local number, now, lifetime, retention, leaving, changes = unpack('<dddddd', ARGV[1])
local node, place = ARGV[2], ARGV[3]

-- An expiry this much later than the caller's own was set before the clock stepped back.
local HORIZON, REAP_EVERY = 300000, 1000

local function unlist(key, listing) try('ZREM', key, listing) end

-- Adds to the node counts of a registration's name and of its rates, and keeps it listed for a
-- while.
local function count_nodes(registration, amount)
  local life, listing, name = registration:match('^(%d+) ((%S+) .*)$')
  -- A damaged registration must not fail every node's heartbeat.
  if not life then return end
  for _, field in ipairs({ name, listing }) do
    local count = call('HINCRBY', SEATS, field, text(amount))
    on_failure(undo_increment, SEATS, amount, field)
    if count == 0 then call('HDEL', SEATS, field) end
  end
  if call('ZADD', LISTED, text(now + life), listing) == 1 then on_failure(unlist, LISTED, listing) end
  prolong(LISTED, tonumber(life))
  return listing
end

local version, nodes

local function set_registration(field, registration)
  local former = call('HGET', SEATS, field)
  if registration == former then return end
  put(SEATS, field, registration, former)
  version = version + 1
  local former_listing = former and count_nodes(former, -1)
  if not registration then return end
  -- When a limiter changes its rates, the former ones leave the list.
  if former_listing and former:match('^%d+ (%S+)') == registration:match('^%d+ (%S+)') then call('ZREM', LISTED, former_listing) end
  count_nodes(registration, 1)
  call('ZREMRANGEBYSCORE', LISTED, '-inf', text(now))
end

local function numbers_of(entry)
  local expires, since, last, registrations = entry:match('^(%d+) (%d+) (%d+) (%d+)')
  return tonumber(expires) or 0, tonumber(since) or 0, tonumber(last) or 0, tonumber(registrations) or 0
end

local function remove_node(id, entry)
  local _, _, _, registrations = numbers_of(entry)
  for registration = 0, registrations - 1 do set_registration(id .. ':' .. text(registration), false) end
  put(NODES, id, false, entry)
  nodes = nodes - 1
end

local function reap()
  local fields = call('HGETALL', NODES)
  nodes = 0
  for i = 1, #fields, 2 do
    if fields[i] ~= '!' then
      local expires = numbers_of(fields[i + 1])
      nodes = nodes + 1
      if expires <= now or expires >= now + lifetime + HORIZON then remove_node(fields[i], fields[i + 1]) end
    end
  end
end

local function beat()
  -- The two hashes have one era, and start again together if either was lost.
  local heading, era, reap_at = call('HGET', NODES, '!')
  era, version, nodes, reap_at = (heading or ''):match('^(%S+) (%d+) (%d+) (%d+)$')
  if not era or era ~= call('HGET', SEATS, '!') then
    call('PEXPIRE', NODES, '0')
    call('PEXPIRE', SEATS, '0')
    heading, era, version, nodes, reap_at = false, node .. '-' .. text(number), 0, 0, 0
    put(SEATS, '!', era, false)
  end
  version, nodes, reap_at = tonumber(version), tonumber(nodes), tonumber(reap_at)

  local entry, before = call('HGET', NODES, node), version
  local _, since, last, registrations = numbers_of(entry or '')
  local own_changes = 0
  if number > last then
    -- `since` includes the version, so that a repeat of the first heartbeat after the node was
    -- dropped gives a new value.
    if not entry then since, nodes = number + 65536 * version, nodes + 1 end
    for i = 4, 2 + 2 * changes, 2 do registrations = math.max(registrations, ARGV[i] + 1) end
    -- This write goes first, so that a Redis that is full refuses the heartbeat.
    local renewed = table.concat({ text(now + lifetime), text(since), text(number), text(registrations), place }, ' ')
    put(NODES, node, renewed, entry)
    for i = 4, 2 + 2 * changes, 2 do set_registration(node .. ':' .. ARGV[i], ARGV[i + 1] ~= '' and ARGV[i + 1]) end
    if leaving == 1 then remove_node(node, renewed) end
    own_changes = version - before
    for gone in ARGV[1]:sub(49):gmatch(('.'):rep(16)) do
      local its_entry = call('HGET', NODES, gone)
      if its_entry then remove_node(gone, its_entry) end
    end
    if now >= reap_at or reap_at > now + 2 * REAP_EVERY then
      reap()
      reap_at = now + REAP_EVERY
    end
    put(NODES, '!', table.concat({ era, text(version), text(nodes), text(reap_at) }, ' '), heading)
    prolong(NODES, math.max(lifetime, retention))
    prolong(SEATS, math.max(lifetime, retention))
  end

  local node_counts = {}
  for i = 4 + 2 * changes, #ARGV do
    node_counts[#node_counts + 1] = tonumber(call('HGET', SEATS, ARGV[i]:match('^%S+'))) or 0
    node_counts[#node_counts + 1] = tonumber(call('HGET', SEATS, ARGV[i])) or 0
  end
  return { since, version - own_changes, version, nodes, call('GET', LAST_POST) or '0-0', node_counts }
end

local report, cause = atomically(beat)
return report or error(cause:gsub('^ERR ', ''), 0)
