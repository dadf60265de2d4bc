-- Rule: what is spent, what is reserved and the job's estimate together fit in every budget.
-- Money is in whole millionths. A reservation counts against whichever day it is now, and the
-- cost falls on the day on which it becomes known, so midnight frees nothing that is still owed.
-- include store/calendar
-- include store/counts
-- include admission/policy
-- include admission/scopes

local budget = { PERIODS = { "daily", "monthly" }, KEPT_MS = 400 * calendar.DAY_MS }
do
  -- The policy lists the zone's offsets from UTC as {from when, offset}, oldest first.
  local function offset_at(at_ms)
    local offset_ms = 0
    for i, change in ipairs(policy.global.offsets or {}) do
      if i == 1 or change[1] <= at_ms then offset_ms = change[2] end
    end
    return offset_ms
  end

  local function spent_keys(day)
    return { daily = KEY.SPENT .. day, monthly = KEY.SPENT .. day:sub(1, 7) }
  end

  local days = cached(function(number)
    local year, month, day = calendar.date(number)
    local name = string.format("%04d-%02d-%02d", year, month, day)
    return { number = number, year = year, month = month, name = name, spent = spent_keys(name) }
  end)

  local today
  at_start(function() today = days[math.floor((now_ms + offset_at(now_ms)) / calendar.DAY_MS)] end)

  local RANKED_MS = { daily = 2 * calendar.DAY_MS, monthly = 32 * calendar.DAY_MS }

  function budget.today() return today.name end

  -- The least that a budget of the scope has left, before reservations; false without a budget.
  local least_left = per_run(function(scope)
    local limits = policy.limits[scope]
    local daily = limits.daily and limits.daily - counts.get(today.spent.daily, scope)
    if not limits.monthly then return daily end
    local monthly = limits.monthly - counts.get(today.spent.monthly, scope)
    return daily and daily < monthly and daily or monthly
  end)

  -- Most jobs fit, and then neither half of the check has anything to add.
  function budget.has_room(scope, estimate)
    local left = least_left[scope]
    return not left or (estimate and counts.get(KEY.RESERVED, scope) + estimate <= left)
  end

  local function check_only(is_reserved)
    return function(blockers, scope, estimate)
      if budget.has_room(scope, estimate) then return blockers end
      local found = {}
      budget.check(found, scope, estimate)
      for _, blocker in ipairs(found) do
        if (blocker.cause == "reserved") == is_reserved then blockers[#blockers + 1] = blocker end
      end
      return blockers
    end
  end

  -- The two halves of the check: what no job's end can mend, and what one can.
  budget.check_spent, budget.check_reserved = check_only(false), check_only(true)

  function budget.reserve(provider, tenant, amount)
    counts.add(KEY.RESERVED, PROVIDER_SCOPE[provider], amount)
    counts.add(KEY.RESERVED, TENANT_SCOPE[tenant], amount)
  end

  -- Tenants are kept in the order of how much of their budgets they have spent, so that `status`
  -- finds the nearest among any number. It lists the default tenant anyway.
  function budget.ranking(period)
    return KEY.NEAREST .. (period == "daily" and today.name or today.name:sub(1, 7))
  end

  function budget.rank(scope, may_have_lost_budget)
    if scope == "tenant:default" then return end
    for _, period in ipairs(budget.PERIODS) do
      local limit, key = policy.limits[scope][period], budget.ranking(period)
      local spent = limit and counts.get(today.spent[period], scope)
      if spent and spent > 0 then
        local is_new = call("ZADD", key, spent / math.max(limit, 1), scope) == 1
        if is_new then call("PEXPIRE", key, digits(RANKED_MS[period]), "NX") end
      elseif limit or may_have_lost_budget then
        call("ZREM", key, scope)
      end
    end
  end

  local charged_tenants = per_run()

  local function rank_charged()
    for scope in pairs(charged_tenants) do
      budget.rank(scope)
    end
  end

  local function add_spent(key, provider, tenant, amount)
    counts.keep_sums(key, budget.KEPT_MS)
    counts.add(key, provider, amount)
    counts.add(key, tenant, amount)
  end

  -- Only for charges.put, which writes the row that this is a total of.
  function budget.charge(who, amount, day)
    if amount == 0 then return end
    local provider, tenant = PROVIDER_SCOPE[who.provider], TENANT_SCOPE[who.tenant]
    local keys = day == today.name and today.spent or spent_keys(day)
    add_spent(keys.daily, provider, tenant, amount)
    add_spent(keys.monthly, provider, tenant, amount)
    least_left[provider], least_left[tenant] = nil, nil
    charged_tenants[tenant], at_end.ranking = true, rank_charged
  end

  -- Near a change of offset, midnight has two readings. The day starts at the first that is in
  -- it.
  local function start_of(day_number)
    local local_ms = day_number * calendar.DAY_MS
    local by_old = local_ms - offset_at(local_ms - calendar.DAY_MS)
    local by_new = local_ms - offset_at(local_ms + calendar.DAY_MS)
    local first = math.min(by_old, by_new)
    return first + offset_at(first) >= local_ms and first or math.max(by_old, by_new)
  end

  function budget.renewed_in_us(period)
    local next_day = period == "daily" and today.number + 1
      or calendar.day_number(today.year, today.month + 1, 1)
    return start_of(next_day) * 1000 - now_us
  end

  function budget.spent_key(period) return today.spent[period] end

  function budget.describe(scope, period)
    return {
      code = "budget",
      scope = scope,
      period = period,
      limit = policy.limits[scope][period],
      spent = counts.get(budget.spent_key(period), scope),
      reserved = counts.get(KEY.RESERVED, scope),
    }
  end

  local function fits(scope, period, estimate, limit)
    local taken = counts.get(budget.spent_key(period), scope) + counts.get(KEY.RESERVED, scope)
    return estimate and taken + estimate <= limit
  end

  function budget.check(blockers, scope, estimate)
    local limits = policy.limits[scope]
    for _, period in ipairs(budget.PERIODS) do
      if limits[period] and not fits(scope, period, estimate, limits[period]) then
        local found = budget.describe(scope, period)
        found.needed = estimate
        if not estimate then
          found.cause, found.needs_person = "no_estimate", true
        elseif estimate > found.limit then
          found.cause, found.needs_person = "never_fits", true
        elseif found.spent + estimate > found.limit then
          found.cause = "spent"
          found.wait_us = budget.renewed_in_us(period)
        else
          found.cause = "reserved"
        end
        blockers[#blockers + 1] = found
      end
    end
  end
end
