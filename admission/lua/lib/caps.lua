-- Rule: the most that a call can cost fits in every budget, and in its job's `max_cost`.
--
-- A call's `terms` are at off-peak prices, in millionths:
--   fixed      the most that it costs apart from its output; nil if it cannot be priced
--   per_token  the price of one more token under its limit on output
--   limit      that limit, and `floor`, the least that it may be lowered to
--   usual      for a call that names no limit: the least that it gets while that fits
--   ceiling    where `limit` is only assumed: the most that it gets under a cap
--   hint       what makes its bound so high, for the words of a refusal
-- include admission/budget
-- include admission/shares

local caps = {}
do
  -- A limit this high cuts hardly any reply, so it is better to lower to it than to wait.
  local AMPLE_TOKENS = 32768
  -- A step that is cut is paid for again, so a job that can wait for its budget takes no less.
  local STEP_TOKENS = 8192

  -- Each cap has `room` now, and `in_flight`, which ending calls may yet give back. Other jobs'
  -- unspent estimates count as gone, or else jobs would wait for each other.
  local function find(who, job)
    local found = {}
    for _, scope in ipairs({ who.provider_scope, who.tenant_scope }) do
      -- A job's estimate is held at its own provider, so it makes no room at another.
      local has_estimate = job and (scope == who.tenant_scope or who.provider == job.provider)
      for _, period in ipairs(budget.PERIODS) do
        if policy.limits[scope][period] then
          local cap = budget.describe(scope, period)
          cap.room = cap.limit - cap.spent - cap.reserved + (has_estimate and job.unspent or 0)
          cap.in_flight = counts.get(KEY.IN_FLIGHT, scope)
          found[#found + 1] = cap
        end
      end
    end
    for _, scope in ipairs(job and job.shares or {}) do
      local cap = shares.describe(scope)
      if cap then
        cap.room = cap.limit - cap.spent - cap.reserved + job.unspent
        found[#found + 1] = cap
      end
    end
    if job and job.max_cost then
      found[#found + 1] = {
        code = "budget",
        limit = job.max_cost,
        spent = job.spent,
        reserved = job.in_flight,
        room = job.max_cost - job.spent - job.in_flight,
        in_flight = job.in_flight,
      }
    end
    return found
  end

  local function least(found, measure)
    local best = found[1]
    for _, cap in ipairs(found) do
      if measure(cap) < measure(best) then best = cap end
    end
    return best, measure(best)
  end

  local function room_now(cap) return cap.room end
  local function room_at_best(cap) return cap.room + cap.in_flight end

  -- Returns {bound, limit if it was lowered, and the cap that lowered it}; or nil and a blocker,
  -- which is_final unless calls in flight may make room.
  -- `job` has provider, unspent (of its estimate), spent, in_flight, max_cost, shares and can_wait.
  function caps.fit(who, terms, ratio, job)
    local found = find(who, job)
    local fixed, per_token = (terms.fixed or 0) * ratio, (terms.per_token or 0) * ratio
    local function bound(limit) return math.ceil(fixed + per_token * limit) end
    local function affordable(room)
      if room < fixed then return -1 end
      return per_token == 0 and math.huge or math.floor((room - fixed) / per_token)
    end

    local limit = terms.limit or 0
    -- With no cap to keep, a worst case would only make the reserved money look alarming.
    if not found[1] then return { bound = 0 } end
    local cap, room = least(found, room_now)
    if not terms.fixed then
      cap.cause, cap.is_final = "no_price", true
      return nil, cap
    end
    if terms.usual and bound(limit) > room / 4 then
      limit = math.min(limit, math.max(terms.usual, math.min(AMPLE_TOKENS, affordable(room / 2))))
    end
    limit = math.min(limit, terms.ceiling or limit)
    local floor, most = math.min(limit, terms.floor or 0), affordable(room)
    if most < limit then
      local tightest, best_room = least(found, room_at_best)
      -- A job that has spent nothing goes back in line, and so loses nothing by waiting.
      if job and (job.can_wait or job.spent + job.in_flight == 0) and tightest.period then
        floor = math.max(floor, math.min(limit, STEP_TOKENS, affordable(tightest.limit / 4)))
      end
      if most >= math.max(AMPLE_TOKENS, floor) then
        limit = math.max(AMPLE_TOKENS, floor, math.floor(most / 2))
      elseif best_room > room and affordable(best_room) >= floor then
        cap.cause, cap.needed, cap.is_brief = "in_flight", bound(limit), true
        return nil, cap
      elseif most >= floor then
        limit = most
      else
        tightest.cause, tightest.needed, tightest.is_final = "call", bound(floor), true
        tightest.hint = terms.hint
        tightest.wait_us = tightest.period and budget.renewed_in_us(tightest.period)
        return nil, tightest
      end
    end
    if limit == (terms.limit or 0) then return { bound = bound(limit) } end
    cap.cause, cap.tokens = "lowered", limit
    return { bound = bound(limit), limit = limit, cap = cap }
  end

  function caps.hold(who, amount)
    counts.add(KEY.IN_FLIGHT, who.provider_scope, amount)
    counts.add(KEY.IN_FLIGHT, who.tenant_scope, amount)
  end
end
