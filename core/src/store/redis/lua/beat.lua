-- Keeps a node on its limiter's roll, and counts the nodes. Scores are expiries, in milliseconds.
-- KEYS: the limiter's nodes, those with the node's rates, those with its former rates, and the
-- store's limiters. ARGV: as named below.
local now, lifetime, retention, leaving = tonumber(ARGV[1]), tonumber(ARGV[2]), tonumber(ARGV[3]), ARGV[4] == '1'
local node, former_node, listing, former_listing = ARGV[5], ARGV[6], ARGV[7], ARGV[8]

local function enrol(key, member, life)
  local is_new = redis.call('ZADD', key, now + life, member)
  redis.call('ZREMRANGEBYSCORE', key, '-inf', now)
  if redis.call('PTTL', key) < life then redis.call('PEXPIRE', key, life) end
  return is_new
end

if former_node ~= node then
  redis.call('ZREM', KEYS[1], former_node)
  redis.call('ZREM', KEYS[3], former_node)
  redis.call('ZREM', KEYS[4], former_listing)
end
local is_new = 0
if leaving then
  redis.call('ZREM', KEYS[1], node)
  redis.call('ZREM', KEYS[2], node)
else
  is_new = enrol(KEYS[1], node, lifetime)
  enrol(KEYS[2], node, lifetime)
end
enrol(KEYS[4], listing, retention)
return { redis.call('ZCARD', KEYS[1]), redis.call('ZCARD', KEYS[2]), is_new }
