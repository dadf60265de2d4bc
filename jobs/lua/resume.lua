#!lua flags=allow-oom
-- Lift a scope's pause and hold, close its breaker, and forgive its debt of tokens.
-- Request  scope, by, if_version (optional; if the pause is another, the reply is is_stale)
-- Reply    lifted; released, the jobs by provider that no pause holds now; unlimited, those of
--          the providers that have no QPS limit; still_paused, the wider pauses that remain
-- include jobs/waiting/waiting
-- include jobs/running/troubles

local scope = request.scope
local kind, name, account = scope:match("^(%a+):?([^:]*):?(.*)$")

local function count_released(provider)
  if pause.read("global") or pause.read("provider:" .. provider) then return 0 end
  if kind == "tenant" then return backlog.of_tenant(name, provider) end

  local function is_released(lane)
    return (kind ~= "account" or lane.account == account) and not pause.read(lane.account_scope)
  end
  local count = record.has_stock(provider)
      and is_released(record.lane(provider))
      and rq.length(provider)
    or 0
  for lane, by_code in pairs(backlog.by_account(provider)) do
    for code, jobs in pairs(is_released(lane) and by_code or {}) do
      if code ~= "paused" and code ~= "delayed" then count = count + jobs end
    end
  end
  return count
end

local function lift_holds(lifted)
  local is_lifted = hold.lift(scope, request.by)
  troubles.forget(scope)
  if kind == "provider" then
    troubles.forget("account:" .. name .. ":default")
    if rate.forgive_tokens(name) then
      audit("debt_forgiven", scope, request.by)
      table.insert(lifted, "debt")
    end
    -- A job that names no account is told to resume its provider.
    is_lifted = hold.lift("account:" .. name .. ":default", request.by) or is_lifted
    lines.open("account:" .. name .. ":default")
    for _, worker in ipairs((workers.read())) do
      local sidelined = workers.scope(worker.name, name)
      troubles.forget(sidelined)
      is_lifted = hold.lift(sidelined, request.by) or is_lifted
    end
    if breaker.close(name, request.by) then table.insert(lifted, "breaker") end
  end
  if is_lifted then table.insert(lifted, "hold") end
end

return reply(function()
  if pause.has_changed(scope, request.if_version) then return { is_stale = true } end
  local answer = { lifted = {}, released = {}, unlimited = {}, still_paused = {} }
  local found = pause.read(scope)
  if found then
    if call("HEXISTS", KEY.PAUSES, scope) == 0 then pause.remember(found, "external") end
    call("DEL", pause.key(scope), scope == "global" and pause.SUSPENDED or pause.key(scope))
    call("HDEL", KEY.PAUSES, scope)
    audit("resume", scope, request.by)
    table.insert(answer.lifted, "pause")
  end
  lift_holds(answer.lifted)
  waiting.reconsider(scope)
  wake_workers()

  local is_narrow = kind == "provider" or kind == "account"
  local touched = is_narrow and { name } or call("SMEMBERS", KEY.PROVIDERS)
  if pause.read("global") then table.insert(answer.still_paused, "global") end
  for _, provider in ipairs(touched) do
    if pause.read("provider:" .. provider) then
      table.insert(answer.still_paused, "provider:" .. provider)
    end
    local count = answer.lifted[1] and count_released(provider) or 0
    if count > 0 then
      answer.released[provider] = count
      if not policy.limits("provider:" .. provider).qps then
        table.insert(answer.unlimited, provider)
      end
    end
  end
  return answer
end)
