-- Every rule, grouped by how many jobs one refusal speaks for. The claim, `why` and `status` all
-- ask here, so they cannot disagree. No check writes; each adds blockers to a list.
--
-- A blocker has a code and a scope; wait_us if its end is known; needs_person if it has none;
-- and is_brief if it only paces jobs that could otherwise run.
-- `who` is what scopes_of gives, and may have allow_peak.
-- `demand` is a job's estimated cost and tokens, the locks that it needs, and the `others` among
-- the providers that it calls. It may have `short` {scopes, cost}, of a call to one of those.
-- include admission/breaker
-- include admission/budget
-- include admission/concurrency
-- include admission/hold
-- include admission/pause
-- include admission/peak
-- include admission/rate
-- include admission/scopes
-- include admission/shares

local rules = {}
do
  -- No job's start changes a pause or the policy, so a claim asks about those once for a scope.
  local is_clear = per_run(
    function(scope) return not (pause.find(scope) or policy.problem or policy.limits[scope].damaged) end
  )

  local function check_standing(blockers, scope)
    pause.check(blockers, scope)
    if not policy.problem then policy.check(blockers, scope) end
  end

  local function check_standing_of_provider(blockers, provider)
    pause.check(blockers, "global")
    pause.check(blockers, "provider:" .. provider)
    policy.check(blockers, "provider:" .. provider)
    peak.check_table(blockers, provider)
    return blockers
  end

  local is_provider_clear = per_run(
    function(name) return not check_standing_of_provider({}, name)[1] end
  )

  local is_read = per_run()

  -- Reads in two commands what the checks of a job would read in eight.
  function rules.read_ahead(who, handler)
    if is_read[who] then return end
    is_read[who] = true
    policy.fetch(who, handler)
    pause.look_for(who.account_scope, who.tenant_scope)
  end

  function rules.check_provider(blockers, provider)
    local scope = PROVIDER_SCOPE[provider]
    if not is_provider_clear[provider] then check_standing_of_provider(blockers, provider) end
    hold.check(blockers, scope)
    breaker.check(blockers, provider)
    concurrency.check(blockers, scope)
    rate.check(blockers, "rate", provider, 1)
    return blockers
  end

  function rules.check_account(blockers, who)
    if not is_clear[who.account_scope] then check_standing(blockers, who.account_scope) end
    hold.check(blockers, who.account_scope)
    if not who.allow_peak then peak.check(blockers, who.provider) end
    concurrency.check(blockers, who.account_scope)
    return blockers
  end

  -- Money that is only reserved may come back at any moment, so it is asked for apart.
  function rules.check_tenant(blockers, who, demand)
    if not is_clear[who.tenant_scope] then check_standing(blockers, who.tenant_scope) end
    local has_room = budget.has_room(who.tenant_scope, demand.cost)
    if not has_room then budget.check_spent(blockers, who.tenant_scope, demand.cost) end
    budget.check_spent(blockers, who.provider_scope, demand.cost)
    concurrency.check(blockers, who.tenant_scope)
    return has_room and blockers or budget.check_reserved(blockers, who.tenant_scope, demand.cost)
  end

  -- What stops the work of a job's other providers. Their rates and money are asked at each call.
  function rules.check_others(blockers, others, short)
    local found = {}
    for _, provider in ipairs(others or {}) do
      local who = scopes_of(provider, "default", "default")
      for _, scope in ipairs({ who.provider_scope, who.account_scope }) do
        pause.check(found, scope)
        hold.check(found, scope)
      end
      if breaker.position(provider) == "open" then breaker.check(found, provider) end
    end
    for _, scope in ipairs(short and short.scopes or {}) do
      budget.check_spent(found, scope, short.cost)
    end
    for _, blocker in ipairs(found) do
      blocker.is_of_other = true
      blockers[#blockers + 1] = blocker
    end
    return blockers
  end

  function rules.check_job(blockers, demand)
    if demand.others then rules.check_others(blockers, demand.others, demand.short) end
    if demand.unknown_handler then
      blockers[1 + #blockers] = {
        code = "no_policy",
        scope = "handler:" .. demand.unknown_handler,
        cause = "unknown_handler",
        needs_person = true,
      }
    end
    for i = 1, #demand.locks do
      concurrency.check(blockers, demand.locks[i])
    end
    if demand.shares then shares.check(blockers, demand.shares, demand.cost) end
    return blockers
  end

  -- Asked of the one job whose turn it is, and the rest wait behind it: small jobs that overtook
  -- a big one would keep the bucket or the budget too low for it for ever.
  function rules.check_turn(blockers, who, demand)
    budget.check_reserved(blockers, who.provider_scope, demand.cost)
    rate.check(blockers, "tokens", who.provider, demand.tokens)
    return blockers
  end

  -- How long until all of these are over; nil if one has no known end.
  function rules.wait_us(blockers)
    local longest = 0
    for _, blocker in ipairs(blockers) do
      if not blocker.wait_us then return nil end
      longest = math.max(longest, blocker.wait_us)
    end
    return longest
  end

  local function for_capped_scopes(who, demand, act)
    act(who.provider_scope)
    act(who.account_scope)
    act(who.tenant_scope)
    for i = 1, #demand.locks do
      act(demand.locks[i])
    end
  end

  -- Takes the slots and locks of a job that is under way. Its money changes as it runs, so that is
  -- left to its reservation.
  function rules.occupy(who, demand) for_capped_scopes(who, demand, concurrency.take) end

  function rules.admit(who, demand, job_id)
    rules.occupy(who, demand)
    rate.spend("rate", who.provider, 1)
    rate.spend("tokens", who.provider, demand.tokens)
    breaker.admit(who.provider, job_id)
  end

  function rules.release(who, demand) for_capped_scopes(who, demand, concurrency.release) end
end
