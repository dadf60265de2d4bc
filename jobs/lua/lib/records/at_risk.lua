-- The jobs that have not ended, although their `by` is near or has passed.
-- include store/base

local at_risk = {}
do
  -- Half the usual margin of `tiers`, by when a provider batch should long have been given up.
  local WARNING_MS = 15 * 60000
  -- A job whose record was lost is never taken off the list, so each counts for a day only.
  local COUNTED_MS = 86400000

  function at_risk.watch(id, by_ms)
    if by_ms <= now_ms then return end
    local warning_ms = math.min(WARNING_MS, math.floor((by_ms - now_ms) / 4))
    call("ZADD", KEY.AT_RISK, digits(by_ms - warning_ms), id)
    at_end.at_risk = function()
      call("ZREMRANGEBYSCORE", KEY.AT_RISK, "-inf", digits(now_ms - COUNTED_MS))
    end
  end

  function at_risk.forget(id) call("ZREM", KEY.AT_RISK, id) end

  function at_risk.count()
    return call("ZCOUNT", KEY.AT_RISK, digits(now_ms - COUNTED_MS), digits(now_ms))
  end
end
