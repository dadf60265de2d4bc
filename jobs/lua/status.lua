#!lua flags=no-writes
-- The whole fleet at a glance. Its cost grows with the providers, accounts and workers, and not
-- with the jobs or the tenants.
-- include jobs/waiting/front
-- include jobs/running/reservations
-- include jobs/records/at_risk
-- include jobs/records/stats
-- include jobs/running/workers

local MOST_LISTED, MOST_OVERDUE = 100, 1000

local function describe_all(blockers)
  for _, blocker in ipairs(blockers) do
    if blocker.code == "paused" then pause.describe(blocker) end
  end
  return blockers
end

local function spending(scope)
  return { budget.describe(scope, "daily"), budget.describe(scope, "monthly") }
end

-- `lane` stands for those that are counted together with it, and `jobs` has their counts.
local function describe_lanes(lane, jobs, since_us)
  local blockers = rules.check_account({}, lane)
  local head_id = lane.is_stock and rq.head(lane.name)
  local head = head_id and record.load(head_id)
  if head then rules.check_tenant(blockers, lane, record.demand(head)) end
  return {
    jobs = jobs,
    blockers = describe_all(blockers),
    since_ms = backlog.runnable_since_ms(lane, since_us),
  }
end

local function describe_provider(provider)
  local scope, accounts = "provider:" .. provider, {}
  for lane, jobs in pairs(backlog.by_account(provider)) do
    accounts[#accounts + 1] = describe_lanes(lane, jobs)
  end
  if record.has_stock(provider) or policy.problem then
    local head_id = rq.head(provider)
    local head = head_id and record.load(head_id)
    accounts[#accounts + 1] = describe_lanes(
      record.lane(provider),
      { ready = rq.length(provider), delayed = rq.count_scheduled(provider) },
      head and rq.parse_us(head.enqueued_at) or now_us
    )
  end

  local blockers = describe_all(rules.check_provider({}, provider))
  local peak_blockers = {}
  peak.check(peak_blockers, provider)
  local limits, first = policy.limits[scope], front.job(provider)
  return {
    name = provider,
    blockers = blockers,
    peak_blocker = peak_blockers[1],
    turn_blockers = first and front.check({}, first) or {},
    accounts = accounts,
    is_listed = limits.is_listed,
    qps = limits.qps,
    burst = limits.burst,
    concurrency = limits.concurrency,
    active = concurrency.active(scope),
    tracking = concurrency.active("tracking:" .. provider),
    peak = peak.describe(provider),
    breaker = breaker.position(provider),
    spending = spending(scope),
    stats = counts.all(stats.key(provider)),
  }
end

local function find_pauses(names)
  local scopes, pauses = { global = true }, {}
  for _, provider in ipairs(names) do
    scopes["provider:" .. provider] = true
  end
  for _, scope in ipairs(select(2, pause.scan(0, 200))) do
    scopes[scope] = true
  end
  local known = call("HSCAN", KEY.PAUSES, 0, "COUNT", MOST_LISTED)[2]
  for i = 1, math.min(#known, 2 * MOST_LISTED), 2 do
    scopes[known[i]] = true
  end
  for scope in pairs(scopes) do
    pauses[#pauses + 1] = pause.find(scope) or nil
  end
  return describe_all(pauses)
end

-- Some of the tenants that have spent this month or hold money, and whether there may be others.
local function sample_tenants()
  local scopes, has_more = {}, false
  for _, key in ipairs({ budget.spent_key("monthly"), KEY.RESERVED }) do
    local cursor, fields = unpack(call("HSCAN", key, 0, "MATCH", "tenant:*", "COUNT", MOST_LISTED))
    has_more = has_more or cursor ~= "0" or #fields > 2 * MOST_LISTED
    for i = 1, math.min(#fields, 2 * MOST_LISTED), 2 do
      scopes[fields[i]] = true
    end
  end
  return scopes, has_more
end

-- The tenants that have used the largest share of a budget: those that rank first by what they have
-- spent, some that hold money, and those that the policy lists. Also says whether any tenant is
-- left out, with a budget or without.
local function tenant_spending()
  local budgeted, scopes, has_more = {}, sample_tenants()
  for _, period in ipairs(budget.PERIODS) do
    for _, scope in ipairs(call("ZRANGE", budget.ranking(period), 0, MOST_LISTED - 1, "REV")) do
      scopes[scope] = true
    end
  end
  for _, tenant in ipairs(policy.global.budgeted_tenants or {}) do
    if tenant ~= "*" then scopes["tenant:" .. tenant] = true end
  end
  local has_default = counts.get(budget.spent_key("monthly"), "tenant:default") > 0
  scopes["tenant:default"] = scopes["tenant:default"] or has_default or nil

  for scope in pairs(scopes) do
    local limits, tenant = policy.limits[scope], { scope = scope, share = 0 }
    for _, period in ipairs((limits.daily or limits.monthly) and spending(scope) or {}) do
      if period.limit then
        table.insert(tenant, period)
        local share = (period.spent + period.reserved) / math.max(period.limit, 1)
        tenant.share = math.max(tenant.share, share)
      end
    end
    budgeted[#budgeted + 1] = tenant[1] and tenant
    has_more = has_more or not tenant[1] and scope ~= "tenant:default"
  end
  table.sort(
    budgeted,
    function(a, b) return a.share > b.share or a.share == b.share and a.scope < b.scope end
  )

  local found = {}
  for i = 1, math.min(#budgeted, MOST_LISTED) do
    for _, period in ipairs(budgeted[i]) do
      found[#found + 1] = period
    end
  end
  return found, has_more or #budgeted > MOST_LISTED
end

-- This script may not write, so while nobody sweeps it works out what a sweep would make of the
-- jobs whose worker is gone: {provider, state} for each.
local function find_lost()
  local lost, is_unswept = {}, reservations.is_unswept(call("HGET", KEY.SWEEP, "pulse_ms"))
  for _, id in ipairs(is_unswept and due(KEY.LEASES, MOST_OVERDUE) or {}) do
    local reservation = reservations.find(id)
    if reservation and not reservation.is_tracked then
      local state = reservations.state_if_lost(reservation, record.load(id) or { lt_damaged = 1 })
      table.insert(lost, { record.lane(reservation.lane).provider, state })
    end
  end
  return lost
end

return reply(function()
  local names = call("SMEMBERS", KEY.PROVIDERS)
  local answer = {
    now_ms = now_ms,
    problem = policy.problem,
    providers = {},
    holds = {},
    jobs = {},
    pauses = find_pauses(names),
    workers = workers.read(),
    needs_person = call("ZCARD", KEY.NEEDS_PERSON),
    at_risk = at_risk.count(),
    bounds_s = stats.BOUNDS_S,
    lost = find_lost(),
  }
  answer.tenant_spending, answer.has_more_tenants = tenant_spending()
  for i, provider in ipairs(names) do
    answer.providers[i] = describe_provider(provider)
  end
  for _, scope in ipairs(hold.sample(MOST_LISTED)) do
    answer.holds[#answer.holds + 1] = hold.find(scope) or nil
  end
  for _, state in ipairs({ "succeeded", "failed", "canceled", "expired", "unknown" }) do
    answer.jobs[state] = call("ZCARD", record.index(state))
  end
  return answer
end)
