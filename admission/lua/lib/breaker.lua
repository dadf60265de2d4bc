-- Rule: a provider that keeps failing gets no jobs for a while, then one probe for the whole fleet.
-- A breaker that closes by hand sends no probe.
-- include admission/audit
-- include admission/policy

local breaker = {}
do
  local function settings_of(provider) return policy.of_provider[provider].breaker end
  local function closes_by_hand(provider) return settings_of(provider).closes == "by_hand" end

  -- {recent = "..x." with x for a failure} while closed; {until_ms, probe = job id} while open.
  local states = per_run(
    function(provider) return cjson.decode(call("HGET", KEY.BREAKERS, provider) or "{}") end
  )

  local function save(provider, state)
    states[provider] = state
    at_end["breaker " .. provider] = function()
      call("HSET", KEY.BREAKERS, provider, cjson.encode(state))
    end
  end

  -- "closed", "open" or "half_open"; nil if the provider has no breaker.
  function breaker.position(provider)
    if not settings_of(provider) then return nil end
    local until_ms = states[provider].until_ms
    if not until_ms then return "closed" end
    return (until_ms > now_ms or closes_by_hand(provider)) and "open" or "half_open"
  end

  function breaker.check(blockers, provider)
    local position = breaker.position(provider)
    if not position or position == "closed" then return end
    local state = states[provider]
    if position == "open" or (position == "half_open" and state.probe) then
      local needs_person = closes_by_hand(provider) or nil
      local is_timed = position == "open" and not needs_person
      blockers[#blockers + 1] = {
        code = "breaker",
        scope = "provider:" .. provider,
        probe = state.probe,
        wait_us = is_timed and state.until_ms * 1000 - now_us or nil,
        needs_person = needs_person,
      }
    end
  end

  function breaker.admit(provider, job_id)
    if breaker.position(provider) ~= "half_open" then return end
    save(provider, { until_ms = states[provider].until_ms, probe = job_id })
    audit("breaker_probing", "provider:" .. provider, "lowtide", "job " .. job_id)
  end

  -- `verdict` is "succeeded", "failed", or anything else for an end that tells nothing.
  function breaker.observe(provider, job_id, verdict, took_ms)
    local settings, state = settings_of(provider), states[provider]
    local slow_ms = settings and settings.slow_ms
    if verdict == "succeeded" and slow_ms and (took_ms or 0) > slow_ms then verdict = "failed" end
    if state.probe == job_id then
      if verdict == "succeeded" then
        breaker.close(provider, "lowtide", "the probe succeeded")
      elseif verdict == "failed" and settings then
        breaker.open(provider, "the probe failed")
      else
        save(provider, { until_ms = state.until_ms })
        wake_workers()
      end
    elseif settings and not state.until_ms and (verdict == "succeeded" or verdict == "failed") then
      local recent = ((state.recent or "") .. (verdict == "failed" and "x" or ".")):sub(
        -settings.window
      )
      if verdict == "succeeded" and recent == state.recent then return end
      local _, failures = recent:gsub("x", "")
      if #recent >= settings.min_jobs and failures / #recent >= settings.failure_rate then
        local what = slow_ms and " jobs failed or were slow" or " jobs failed"
        breaker.open(provider, failures .. " of the last " .. #recent .. what)
      elseif recent ~= state.recent then
        save(provider, { recent = recent })
      end
    end
  end

  function breaker.open(provider, reason)
    save(provider, { until_ms = now_ms + settings_of(provider).cooldown_ms })
    audit("breaker_opened", "provider:" .. provider, "lowtide", reason)
  end

  function breaker.close(provider, by, reason)
    if not states[provider].until_ms then return false end
    save(provider, {})
    audit("breaker_closed", "provider:" .. provider, by, reason)
    wake_workers()
    return true
  end
end
