-- Reads the applied policy. Each entry is JSON behind a checksum, so that a damaged limit is
-- never taken for no limit.
-- include store/base

-- `global` has the settings that belong to no scope.
local policy = {}
do
  -- Entries are known by their whole text, so one that is damaged later is noticed too.
  local decoded = cached(function(entry)
    local json = entry:sub(9)
    return redis.sha1hex(json):sub(1, 8) == entry:sub(1, 8) and cjson.decode(json)
  end)

  -- Returns the problem, if there is one; or else the global settings and the revision.
  local function read_head()
    local head = redis.pcall("HMGET", KEY.POLICY, "version", "revision", "fleet")
    if head.err then return "unreadable" end
    if not head[1] then return call("EXISTS", KEY.POLICY) == 0 and "missing" or "unreadable" end
    if head[1] ~= "1" then return tonumber(head[1]) and "unknown_version" or "unreadable" end
    local global = head[2] and head[3] and decoded[head[3]]
    if not global or global.fields ~= call("HLEN", KEY.POLICY) then return "unreadable" end
    return nil, global, head[2]
  end

  at_start(function()
    policy.problem, policy.global, policy.revision = read_head()
    policy.global = policy.global or {}
    -- A worker may opt out of failing closed.
    policy.is_waived = policy.problem and request.fail_open
    -- Leases and retention go on while the policy is unreadable.
    policy.lease_ms = policy.global.lease_ms or 15000
    policy.retention_ms = policy.global.retention_ms or 7 * 86400000
    policy.key_retention_ms = policy.global.key_retention_ms or 30 * 86400000
  end)

  local NO_LIMITS, DAMAGED = {}, { damaged = "unreadable" }

  local stored, fetched = once(function(name) return call("HGET", KEY.POLICY, name) end)

  -- That of a tenant that was set at run time, or false. Its name is also kept apart, so that a
  -- lost entry is not taken for a tenant that has none.
  function policy.run_time_entry(tenant)
    local entry = redis.pcall("HGET", KEY.TENANTS, tenant)
    if not entry and not redis.pcall("ZSCORE", KEY.TENANT_NAMES, tenant) then return false end
    return type(entry) == "string" and decoded[entry] or { damaged = "damaged_tenant" }
  end

  -- An entry by its name, such as "provider:deepseek"; false if there is none.
  policy.entry = once(function(name)
    if policy.problem then return false end
    local entry = stored(name)
    if entry then return decoded[entry] or DAMAGED end
    local tenant = name ~= "tenant:default" and name:match("^tenant:([^*]+)$")
    return tenant and policy.run_time_entry(tenant)
  end)

  -- Fetches in one command the entries that the rules will ask for about `who` and a handler.
  function policy.fetch(who, handler)
    if policy.problem then return end
    if fetched[who.account_scope] ~= nil and fetched[who.tenant_scope] ~= nil then return end
    local names = { who.account_scope, who.tenant_scope }
    if fetched[who.provider_scope] == nil or fetched["tenant:*"] == nil then
      local any_account = "account:" .. who.provider .. ":*"
      handler = handler and "handler:" .. handler
      names = { names[1], names[2], who.provider_scope, any_account, "tenant:*", handler }
    end
    for i, entry in ipairs(call("HMGET", KEY.POLICY, unpack(names))) do
      fetched[names[i]] = entry
    end
  end

  -- The limits of a scope. An account or tenant that is not listed has those of "*".
  local wildcard_of = cached(function(scope) return (scope:gsub("[^:]+$", "*")) end)
  policy.limits = per_run(
    function(scope) return policy.entry(scope) or policy.entry(wildcard_of[scope]) or NO_LIMITS end
  )
  policy.of_provider = per_run(function(name) return policy.limits["provider:" .. name] end)

  function policy.check(blockers, scope)
    local problem = policy.problem
    if policy.limits[scope].damaged then
      problem = policy.limits[scope].damaged
    elseif not problem and scope:find("^provider:") and not policy.entry(scope) then
      problem = "unknown_provider"
    end
    if problem and not policy.is_waived then
      blockers[#blockers + 1] =
        { code = "no_policy", scope = scope, cause = problem, needs_person = true }
    end
  end
end
