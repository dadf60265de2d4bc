-- The rules that a paid call passes before its cost is fitted to the caps. They are those of a
-- launch, without the ones that hand out slots.
-- `who` is what scopes_of gives, and may have allow_peak and model_scope.
-- include admission/breaker
-- include admission/hold
-- include admission/pause
-- include admission/peak
-- include admission/window

local call_rules = {}
do
  local function paced_scopes(who) return { who.provider_scope, who.tenant_scope, who.model_scope } end

  local function check_pauses(blockers, who)
    for _, scope in ipairs({ "global", who.provider_scope, who.account_scope, who.tenant_scope }) do
      pause.check(blockers, scope)
    end
  end

  -- `parks` has the codes for which a running job stops. It works on through a peak's margin.
  function call_rules.check_parking(blockers, who, parks)
    if parks.paused then check_pauses(blockers, who) end
    if parks.peak and not who.allow_peak and peak.is_now(who.provider) then
      peak.check(blockers, who.provider)
    end
  end

  -- Pauses, peaks and breakers let the calls of a running job pass, as they let the job finish,
  -- unless it parks for them. Without `tokens`, it is a call that no rate counts.
  function call_rules.check(who, tokens, is_of_job, parks)
    local found, blockers = {}, {}
    call_rules.check_parking(found, who, parks or {})
    for i, blocker in ipairs(found) do
      -- A copy, since the rule gives its own to other calls too, which may wait.
      blockers[i] = { is_final = true }
      for name, value in pairs(blocker) do
        blockers[i][name] = value
      end
    end
    policy.check(blockers, who.provider_scope)
    peak.check_table(blockers, who.provider)
    hold.check(blockers, who.provider_scope)
    hold.check(blockers, who.account_scope)
    if not is_of_job then
      check_pauses(blockers, who)
      -- Only a job can probe a breaker, and none may be waiting. So calls go on after its cooldown.
      if breaker.position(who.provider) == "open" then breaker.check(blockers, who.provider) end
      if not who.allow_peak then peak.check(blockers, who.provider) end
    end
    for _, scope in ipairs(paced_scopes(who)) do
      if not policy.problem and scope ~= who.provider_scope then policy.check(blockers, scope) end
      if tokens then
        window.check(blockers, "requests", scope, 1)
        window.check(blockers, "tokens", scope, tokens)
      end
    end
    return blockers
  end

  function call_rules.admit(who, tokens)
    for _, scope in ipairs(paced_scopes(who)) do
      window.add("requests", scope, 1)
      window.add("tokens", scope, tokens)
    end
  end

  -- A provider may count a call's tokens as late as its end, so that is where they go.
  function call_rules.correct(who, estimate, second, tokens)
    for _, scope in ipairs(paced_scopes(who)) do
      window.add("tokens", scope, -estimate, second)
      window.add("tokens", scope, tokens)
    end
  end
end
