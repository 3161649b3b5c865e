-- Keeps buckets draining when a clock steps back. Times come from callers, which follow Redis's
-- clock but learn of a step up to a heartbeat late. A caller that is behind may only be delayed,
-- so its time alone never shows that a bucket's is in the future.
local LONGEST_DELAY = 60000000
local min, max, ceil = math.min, math.max, math.ceil

-- The latest that the time can be, what to add to the caller's times to keep them within that,
-- and how far the clock is known to have gone back. Under a manual clock they stay as they are.
local latest, shift, step, time = math.huge, 0, 0, nil

-- `stepped_back` is the size of a recent step that the caller has seen, or zero.
local function read_clock(now, stepped_back)
  -- Some hosted services refuse TIME in a script.
  time = time or try('TIME')
  latest = time.err and now + LONGEST_DELAY or time[1] * 1000000 + time[2]
  -- On a Cluster, the clock that stepped may be another primary's.
  if stepped_back > 0 and (time.err or latest - now > stepped_back / 2) then latest = now end
  latest = latest + CLOCK_ERROR
  shift = min(latest - now, 0)
  step = max(stepped_back, -shift)
end
