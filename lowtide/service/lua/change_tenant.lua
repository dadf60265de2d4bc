#!lua
-- Change a tenant, or its tokens, at run time. A repeated request changes and audits nothing.
-- Request  name, by, action, and words for the audit log; to set, entry; to create, id and grant;
--          to revoke, id
-- Reply    refused, if nothing was done: in_file, no_tenant, no_token or has_jobs
-- replica awaited
-- include admission/audit
-- include jobs/waiting/waiting
-- include service/api_tokens

local name, scope, ACTIONS = request.name, "tenant:" .. request.name, {}

local function is_in_file() return call("HEXISTS", KEY.POLICY, scope) == 1 end
local function was_withdrawn(what) return call("SISMEMBER", KEY.WITHDRAWN, what) == 1 end
local function record_it() audit(request.action, scope, request.by, request.words) end

-- The policy remembers what it has read, so nothing may ask for this tenant's limits before this.
local function put_in_force()
  record_it()
  budget.rank(scope, true)
  waiting.reconsider(scope)
  wake_workers()
end

function ACTIONS.set_tenant()
  if is_in_file() then return "in_file" end
  if call("TYPE", KEY.TENANTS).ok ~= "hash" then call("DEL", KEY.TENANTS) end
  local is_new = call("ZADD", KEY.TENANT_NAMES, 0, name) == 1
  if not is_new and call("HGET", KEY.TENANTS, name) == request.entry then return end
  call("HSET", KEY.TENANTS, name, request.entry)
  call("SREM", KEY.WITHDRAWN, name)
  put_in_force()
end

local function would_free_jobs_of_any_budget()
  local own, others = policy.run_time_entry(name), policy.entry("tenant:*") or {}
  if not (own.daily or own.monthly or own.damaged) or others.daily or others.monthly then return end
  return call("EXISTS", KEY.TENANT_BACKLOG .. name) == 1 or concurrency.active(scope) > 0
end

function ACTIONS.remove_tenant()
  if not policy.run_time_entry(name) then
    return is_in_file() and "in_file" or not was_withdrawn(name) and "no_tenant"
  end
  if would_free_jobs_of_any_budget() then return "has_jobs" end
  for _, id in ipairs(api_tokens.issued_to(name)) do
    api_tokens.remove(id)
  end
  call("HDEL", KEY.TENANTS, name)
  call("ZREM", KEY.TENANT_NAMES, name)
  call("SADD", KEY.WITHDRAWN, name)
  put_in_force()
end

function ACTIONS.create_token()
  if is_in_file() then return "in_file" end
  if not policy.run_time_entry(name) then return "no_tenant" end
  if call("HEXISTS", KEY.TOKENS, request.id) == 1 or was_withdrawn(request.id) then return end
  api_tokens.put(request.id, request.grant)
  record_it()
end

function ACTIONS.revoke_token()
  if call("HEXISTS", KEY.TOKENS, request.id) == 0 then
    return not was_withdrawn(request.id) and "no_token"
  end
  api_tokens.remove(request.id)
  record_it()
end

return reply(function() return { refused = ACTIONS[request.action]() or nil } end)
