#!lua flags=allow-oom
-- Renew a worker's leases on provider batches, and give it some that are due. A lease is only the
-- time at which one is due again, so one whose worker is lost needs no sweep.
--
-- Request  worker; held, name -> fence; room, for how many more; fence, for those;
--          providers (default: all) and skip, both as sets
-- Reply    taken, each with its fields; wait_ms, until another that it could serve is due
-- include admission/hold
-- include admission/policy
-- include jobs/money/provider_batches
-- include jobs/running/workers

local MOST_SEEN = 100

local can_serve = once(function(provider)
  local is_assigned = not request.providers or request.providers[provider]
  return is_assigned
    and not request.skip[provider]
    and not hold.find(workers.scope(request.worker, provider))
end)

local function lease(name)
  call("ZADD", KEY.PROVIDER_BATCHES, digits(now_ms + policy.lease_ms), name)
end

local function take(name)
  local key = provider_batches.key(name)
  call("HSET", key, "fence", request.fence)
  lease(name)
  local taken = to_map(call("HGETALL", key))
  if call("HGET", KEY.GATHERING, taken.group) == name then
    call("HDEL", KEY.GATHERING, taken.group)
  end
  local setback_us = tonumber(call("HGET", KEY.SETBACK, "at_us")) or 0
  taken.name, taken.now_ms, taken.open = name, now_ms, call("SCARD", KEY.BATCHED_CALLS .. name)
  taken.setback_ms = math.ceil(setback_us / 1000)
  taken.predates_setback = tonumber(taken.opened_us) <= setback_us
  taken.quota = provider_batches.quota(provider_batches.quota_key(taken.provider, taken.model))
    or nil
  return taken
end

return reply(function()
  for name, fence in pairs(request.held) do
    if call("HGET", provider_batches.key(name), "fence") == fence then lease(name) end
  end
  local answer = { taken = {} }
  local first = call("ZRANGE", KEY.PROVIDER_BATCHES, 0, MOST_SEEN - 1, "WITHSCORES")
  for i = 1, policy.problem and 0 or #first, 2 do
    local name, wait_ms = first[i], first[i + 1] - now_ms
    local provider = call("HGET", provider_batches.key(name), "provider")
    if provider and can_serve(provider) and not request.held[name] then
      if wait_ms > 0 or #answer.taken >= request.room then
        answer.wait_ms = wait_ms
        break
      end
      table.insert(answer.taken, take(name))
    end
  end
  return answer
end)
