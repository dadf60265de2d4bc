-- Rule: the calls of any one minute stay within `requests_per_minute` and `tokens_per_minute`.
--
-- A bucket would let twice the limit into one minute, which providers that count a sliding minute
-- refuse. Amounts are kept by the second, and count a little longer than a minute, since a call
-- reaches its provider some time after it was admitted.
-- include admission/policy

local window = {}
do
  local KEPT_S = 62
  local SETTING = { requests = "requests_per_minute", tokens = "tokens_per_minute" }

  at_start(function() window.second = math.floor(now_ms / 1000) end)

  local function limit_of(kind, scope) return policy.limits[scope][SETTING[kind]] end

  local read, known = once(function(key)
    local found, flat = { total = 0, seconds = {} }, call("HGETALL", key)
    for i = 1, #flat, 2 do
      local second, amount = tonumber(flat[i]), tonumber(flat[i + 1])
      if second + KEPT_S > window.second then
        found.seconds[second], found.total = amount, found.total + amount
      else
        call("HDEL", key, flat[i])
      end
    end
    return found
  end)

  local function key_of(kind, scope) return KEY.WINDOW .. kind .. " " .. scope end

  -- A call that is bigger than the limit waits for an empty minute.
  function window.check(blockers, kind, scope, amount)
    local limit = limit_of(kind, scope)
    local found = limit and read(key_of(kind, scope))
    local excess = found and found.total + math.min(amount, limit) - limit
    if not excess or excess <= 0 then return end
    local second = window.second - KEPT_S
    while excess > 0 and second < window.second do
      second = second + 1
      excess = excess - (found.seconds[second] or 0)
    end
    blockers[#blockers + 1] = {
      code = kind == "requests" and "rate" or "tokens",
      cause = "calls",
      scope = scope,
      limit = limit,
      needed = amount,
      is_brief = true,
      wait_us = (second + KEPT_S) * 1000000 - now_us,
    }
  end

  -- With `second`, a negative amount takes back what was added then.
  function window.add(kind, scope, amount, second)
    second = second or window.second
    if amount == 0 or second + KEPT_S <= window.second or not limit_of(kind, scope) then return end
    local key = key_of(kind, scope)
    local sum = math.max(0, call("HINCRBY", key, digits(second), digits(amount)))
    if sum == 0 then call("HDEL", key, digits(second)) end
    if sum == amount then call("PEXPIRE", key, digits(KEPT_S * 1000)) end
    local found = known[key]
    if found then
      found.seconds[second], found.total = sum, found.total + sum - (found.seconds[second] or 0)
    end
  end
end
