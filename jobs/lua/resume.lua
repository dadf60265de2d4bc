#!lua flags=allow-oom
-- Lift a scope's pause and hold, close its breaker, and forgive its debt of tokens.
-- Request  scope, by, if_version (optional; if the pause is another, the reply is is_stale)
-- Reply    lifted; released, the jobs by provider that may start now; still_held, how many others
--          are due; unlimited, those of the providers that have no QPS limit; still_paused, the
--          wider pauses that remain
-- include jobs/waiting/waiting
-- include jobs/running/troubles

local scope = request.scope
local kind, name, account = scope:match("^(%a+):?([^:]*):?(.*)$")

-- These only pace jobs, or are no rule's doing.
local LETS_GO = { ready = true, concurrency = true, rate = true, tokens = true, no_worker = true }
local LEAST_COST = 1

local function is_stopped(lane)
  local blockers = rules.check_account(rules.check_provider({}, lane.provider), lane)
  budget.check_spent(blockers, lane.provider_scope, LEAST_COST)
  if kind == "tenant" then budget.check_spent(blockers, scope, LEAST_COST) end
  for _, blocker in ipairs(blockers) do
    if not LETS_GO[blocker.code] then return true end
  end
end

-- The due jobs of the scope that may start in their turn, and those that something else stops.
local function count_released(provider)
  local free, all = 0, 0
  local function count(lane, by_code)
    if kind == "account" and lane.account ~= account then return end
    local is_open = not is_stopped(lane)
    for code, jobs in pairs(by_code) do
      if code ~= "delayed" then all = all + jobs end
      if is_open and LETS_GO[code] then free = free + jobs end
    end
  end
  if record.has_stock(provider) then
    count(record.lane(provider), { ready = rq.length(provider) })
  end
  for lane, by_code in pairs(backlog.by_account(provider)) do
    count(lane, by_code)
  end
  -- A tenant's jobs are counted without their reasons, so the provider's counts are the bound.
  if kind == "tenant" then all = math.min(all, backlog.of_tenant(name, provider)) end
  return math.min(free, all), math.max(all - free, 0)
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
  local answer = { lifted = {}, released = {}, still_held = 0, unlimited = {}, still_paused = {} }
  local found = pause.read(scope)
  if found then
    pause.notice_found(found)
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
    local count, held = 0, 0
    if answer.lifted[1] then
      count, held = count_released(provider)
    end
    answer.still_held = answer.still_held + held
    if count > 0 then
      answer.released[provider] = count
      if not policy.of_provider[provider].qps then table.insert(answer.unlimited, provider) end
    end
  end
  return answer
end)
