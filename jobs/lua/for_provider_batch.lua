#!lua flags=allow-oom
-- What the worker that has taken a provider batch reads and writes. All of it is safe to send twice.
--
-- Request  name, fence, worker, action, and what the action takes
-- Reply    the action's; false if the fence is not the latest
-- replica awaited
-- include jobs/money/calls
-- include jobs/running/polls
-- include jobs/waiting/lines

local name = request.name
local KEY_OF_BATCH, OPEN = provider_batches.key(name), KEY.BATCHED_CALLS .. name
local UNSENT = KEY.UNSENT_CALLS .. name
local fence, provider, model = unpack(call("HMGET", KEY_OF_BATCH, "fence", "provider", "model"))

local MOST_SURVEYED = 1000
local QUOTA_KEPT_MS = 3600000
-- A job's wait doubles with each miss, so this many take about an hour.
local MOST_MISSES = 12

local actions = {}

local function is_paused(...)
  for _, scope in ipairs({ "global", "provider:" .. provider, ... }) do
    if pause.find(scope) then return true end
  end
  return false
end

-- Takes progress and limits. It may take where and until_ms, for `why`; a `hold` to place; a `quota`
-- that was learnt; is_sent; and wait_ms, with which the worker lets go.
function actions.save()
  local fields = {}
  for _, field in ipairs({ "progress", "limits", "where", "until_ms" }) do
    if request[field] then add_pair(fields, field, request[field]) end
  end
  call("HSET", KEY_OF_BATCH, unpack(fields))
  if request.is_sent then call("UNLINK", UNSENT) end
  if request.quota then
    local key = provider_batches.quota_key(provider, model)
    call("SET", key, digits(request.quota), "PX", QUOTA_KEPT_MS)
  end
  if request.hold then
    local who = scopes_of(provider, "default", "default")
    troubles.place_hold(who, request.hold, "provider batch " .. name, request.worker)
  end
  if request.wait_ms then call("HDEL", KEY_OF_BATCH, "fence") end
  call("ZADD", KEY.PROVIDER_BATCHES, digits(now_ms + (request.wait_ms or policy.lease_ms)), name)
  return { is_paused = is_paused() }
end

function actions.close()
  if call("EXISTS", OPEN) == 1 then return false end
  call("UNLINK", KEY_OF_BATCH, UNSENT)
  call("ZREM", KEY.PROVIDER_BATCHES, name)
  return { is_closed = true }
end

function actions.survey()
  local found = {}
  local fields = { "provider", "model", "by_ms", "opened_us", "size", "tokens", "progress" }
  for _, other in ipairs(call("ZRANGE", KEY.PROVIDER_BATCHES, 0, MOST_SURVEYED - 1)) do
    local values = call("HMGET", provider_batches.key(other), unpack(fields))
    if values[1] == provider then found[#found + 1] = { other, unpack(values, 2) } end
  end
  return { found = found }
end

-- A job that is being stopped leaves its call only at its poll, which needs a free slot.
local function may_send(paid)
  local who = scopes_of(paid.provider, paid.account, paid.tenant)
  return not (
    paid.is_left
    or redis.pcall("HEXISTS", rq.key("job", paid.job), "lt_stop") == 1
    or is_paused(who.account_scope, who.tenant_scope)
    or hold.find(who.provider_scope)
    or hold.find(who.account_scope)
  )
end

-- Takes start and most.
function actions.read_unsent()
  local found = {}
  for _, entry in ipairs(call("LRANGE", UNSENT, request.start, request.start + request.most - 1)) do
    local id = entry:match("^%S+")
    if call("SISMEMBER", OPEN, id) == 1 then
      local paid = calls.find(id)
      local body = paid and may_send(paid) and entry:sub(#id + 2) or nil
      found[#found + 1] = { id = id, body = body, limit = body and paid.grant.limit }
    end
  end
  return { found = found }
end

-- Takes ids.
function actions.read_admitted()
  local found = {}
  for i, is_open in ipairs(call("SMISMEMBER", OPEN, unpack(request.ids))) do
    local paid = is_open == 1 and calls.find(request.ids[i])
    if paid then
      local grant = paid.grant
      grant.id, grant.guess, grant.tokens, grant.cap = paid.id, paid.guess or 0, paid.tokens, nil
      grant.entry, grant.is_whole_job = paid.entry, paid.is_whole_job
      found[#found + 1] = grant
    end
  end
  return { found = found }
end

-- The job's next poll finds the answer. After a miss, or if the job is a function, that poll puts
-- it back in line.
local function tell_job(paid, reservation, ended)
  local key = rq.key("job", paid.job)
  local found = redis.pcall("HMGET", key, "lt_state", "lt_answers", "lt_misses", "lt_by")
  if not found[1] then return end
  local fields = { lt_answers = (found[2] or "") .. paid.id .. " " .. ended.outcome .. "\n" }
  if ended.miss or not paid.is_whole_job then
    reservation.back_at_ms = reservation.back_at_ms or now_ms
  end
  if ended.miss == "counted" then
    local misses, left_ms = (tonumber(found[3]) or 0) + 1, (tonumber(found[4]) or 0) - now_ms
    fields.lt_misses, fields.lt_unbatched = misses, misses >= MOST_MISSES and 1 or nil
    reservation.back_at_ms = now_ms + math.floor(math.min(500 * 2 ^ misses, left_ms / 10))
  elseif ended.miss == "final" then
    fields.lt_unbatched = 1
  end
  call("HSET", key, from_map(fields))
end

local function finish(ended)
  if call("SREM", OPEN, ended.id) == 0 then return end
  local paid = calls.find(ended.id)
  if not paid then return end
  local reservation = calls.finish(paid, ended)
  wake_workers()
  if not reservation then return lines.open("tenant:" .. paid.tenant) end
  counts.add(KEY_OF_BATCH, "wanted", -1)
  tell_job(paid, reservation, ended)
  reservations.save(paid.job, reservation)
  if not calls.outlast_lease(reservation) then
    polls.hasten(record.lane(reservation.lane).provider, paid.job)
  end
end

-- Takes ends, each as calls.finish takes it, with its job's `outcome` and perhaps a `miss`.
-- Or it takes one that `most` of the open calls are to end `like`.
function actions.finish()
  for _, ended in ipairs(request.ends or {}) do
    finish(ended)
  end
  for _, id in ipairs(request.like and call("SRANDMEMBER", OPEN, request.most) or {}) do
    request.like.id = id
    finish(request.like)
  end
  return { open = call("SCARD", OPEN) }
end

return reply(function() return fence == request.fence and actions[request.action]() end)
