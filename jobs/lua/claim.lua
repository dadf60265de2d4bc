#!lua
-- Admission and dequeue in one step: for each free slot, take a job with its tokens, slot and
-- lease, or take nothing. A full or read-only Redis refuses this script outright.
--
-- Request  worker; number, which grows with each new request; execution, the prefix of the ids;
--          slots; revision of the policy that the worker holds; providers (default: all);
--          skip, what it cannot run, as jobs/fitness names it; in_order; fail_open; host, where
--          it keeps sessions; kind, as waiting/idle.lua takes it; mark, as jobs/witness takes it;
--          and perhaps a request of jobs/settle's, which is served first
-- Reply    claims, with their payloads as raw values; wait_us until something may change,
--          and is_covered if another worker will look then;
--          or the policy's problem; or a newer document, in which case nothing is claimed;
--          settled, the reply to that other request; event, the id of the last job's start
-- replica required
-- include jobs/waiting/candidates
-- include jobs/relatives/dependencies
-- include jobs/waiting/idle
-- include jobs/waiting/rejudge
-- include jobs/running/settling

local MEMORY_KEY = KEY.CLAIMED .. request.worker
local MEMORY_MS = "3600000"
local MOST_PROMOTED, MOST_REVIEWED, MOST_POLLS_LEFT = 16, 100, 16
-- Jobs that fall due together are all lined up before one starts, unless that would take seconds.
local MOST_AWAITED = 5000
local POLL_LATER_MS = 6000
-- A worker renews no lease while it reads the reply, which takes long on a slow link.
local bytes_left = 256 * 1024

local answer, payloads, taken = { claims = {} }, {}, {}

-- A job that `is_new` has never run, and so has no log.
local function hand_over(id, execution, is_new)
  local job = record.load(id) or { id = id }
  local is_stock = job.lane and job.lane.is_stock
  local max_cost = record.max_cost(job)
  local allowance = max_cost and max_cost - record.spent_since_asked(job)
  local shared, scope
  if job.lt_shares then
    shared, scope = shares.left(record.demand(job).shares)
  end
  local is_shared = shared and shared < (allowance or math.huge)
  local by_ms = job.lt_by and tonumber(job.lt_by)
  local of_tenant = job.lane and policy.limits[job.lane.tenant_scope] or {}
  taken[#taken + 1] = { id, execution }
  bytes_left = bytes_left - #(job.data or "")
  answer.claims[#taken] = {
    execution = execution,
    job = record.export_claimed(job),
    allowance = is_shared and shared or allowance,
    cap = is_shared and scope or nil,
    has_tenant_budget = (of_tenant.daily or of_tenant.monthly) and true,
    waited_s = job.lt_entered and (now_ms - job.lt_entered) / 1000,
    by_in_ms = by_ms and math.min(by_ms, job.lt_deadline or by_ms) - now_ms,
    log_size = not is_new and tonumber(redis.pcall("STRLEN", KEY.LOG .. id)) or nil,
  }
  payloads[#payloads + 1] = is_stock and call("HGETALL", rq.key("job", id)) or job.data or ""
end

local function next_execution() return request.execution .. "-" .. DIGITS[#taken] end

-- When a poll that this worker cannot make should be offered again; nil if it can. A job that is
-- being stopped is never kept waiting for a handler that is gone.
local function put_off_until(job)
  if policy.problem or not job.lt_handler then return nil end
  if not record.handler(job).can_track then return not job.lt_stop and now_ms + POLL_LATER_MS end
  return request.skip[fitness.key(job.lane.provider, job.lt_handler)] and now_ms
end

-- Polls go on through pauses and peaks. Only a rate of their own holds them.
local function claim_polls(provider)
  if absent[polls.key(provider)] then return end
  local left = 0
  while #taken < request.slots and bytes_left > 0 and left < MOST_POLLS_LEFT do
    local id, at_ms = polls.first(provider)
    if not id then break end
    local blockers = { at_ms > now_ms and { wait_us = at_ms * 1000 - now_us } or nil }
    rate.check(blockers, "polls", provider, 1)
    if blockers[1] then
      candidates.look_again_in(rules.wait_us(blockers))
      break
    end

    polls.remove(provider, id)
    local reservation = reservations.find(id)
    local later_ms = reservation
      and put_off_until(record.load_or_replace(id, reservation.lane, "tracking"))
    if later_ms then
      left = left + 1
      at_end["poll " .. id] = function() polls.schedule(provider, id, later_ms) end
    elseif reservation then
      rate.spend("polls", provider, 1)
      executions.start_poll(id, reservation, next_execution())
      hand_over(id, next_execution())
    end
  end
end

local function claim_jobs(asked)
  local is_empty = {}
  while #taken < request.slots do
    if bytes_left <= 0 then return candidates.look_again_in(0) end
    local best
    for i = 1, #asked do
      local provider = asked[i]
      if best and request.in_order and best.job.lane.is_stock then break end
      if not is_empty[provider] then
        local found
        found, is_empty[provider] = candidates.best(provider)
        best = candidates.better(best, found)
      end
    end
    if not best or candidates.may_hide_better(best) then return end
    local execution, is_new = next_execution(), not best.job.lt_execution
    executions.start(best.job, best.demand, execution, request.worker)
    hand_over(best.job.id, execution, is_new)
  end
end

-- Returns whether jobs may start.
local function promote()
  return not waiting.has_timed()
    or waiting.promote(MOST_PROMOTED) < MOST_PROMOTED
    or waiting.count_due() > MOST_AWAITED
end

local function claim()
  if policy.revision and policy.revision ~= request.revision then
    answer.document, answer.revision = call("HGET", KEY.POLICY, "document"), policy.revision
    return
  end
  local may_start = not policy.problem or policy.is_waived
  if request.slots > 1 then gathered.begin() end
  -- As a rule none of these exists, and then no library need ask about its own.
  local stopping = { KEY.DOUBTS, KEY.HOLDS, KEY.PAUSE, pause.SUSPENDED }
  look_for(KEY.CHORES, KEY.DELAYED, KEY.PEAK_FROM, unpack(stopping))
  if not absent[KEY.DOUBTS] and setback.review() then
    answer.wait_us = 0
    return
  end
  if chores.exist() and dependencies.work() then candidates.look_again_in(0) end
  -- What has just become free must be in line before anything is chosen.
  local is_lined_up = may_start and rejudge.step(MOST_REVIEWED) and promote()
  local asked = {}
  for _, provider in ipairs(request.providers or providers.to_ask()) do
    local is_sidelined = not absent[KEY.HOLDS]
      and hold.find(workers.scope(request.worker, provider))
    if not (request.skip[provider] or is_sidelined) then
      asked[#asked + 1] = provider
      local stock, paused = rq.key("queue", provider), pause.key("provider:" .. provider)
      look_for(stock, paused, polls.key(provider), lines.rare_keys(provider))
    end
  end
  if request.revision then
    for _, provider in ipairs(asked) do
      claim_polls(provider)
    end
  end
  answer.problem = policy.problem
  if not may_start then return end

  if is_lined_up then
    claim_jobs(asked)
  else
    candidates.look_again_in(0)
  end
  if #taken < request.slots and waiting.has_timed() then
    candidates.look_again_in(waiting.next_promotion_us())
  end
  answer.wait_us = candidates.wait_us
end

return reply(function()
  local last = cjson.decode(call("GET", MEMORY_KEY) or '{"number": -1}')
  -- If Redis has the worker's previous request, it has all that came before too.
  if request.mark and request.number > last.number + 1 then
    setback.notice(request.mark, request.worker)
  end
  answer.settled = request.outcomes and settling.record(request.outcomes, request.with_costs)
  if request.number < last.number then return answer end
  if request.number == last.number then
    -- Give the same claims again, even if they were none: nobody may await this copy's reply.
    answer.is_repeat = true
    for _, pair in ipairs(last.taken) do
      hand_over(pair[1], pair[2])
    end
    return answer, payloads
  end

  -- If the claim fails half way, the same request finds what it took.
  at_end.memory = function()
    local memory = cjson.encode({ number = request.number, taken = taken })
    call("SET", MEMORY_KEY, memory, "PX", MEMORY_MS)
  end
  claim()
  answer.event = taken[1] and events.last_id
  if #taken < request.slots then
    answer.is_covered =
      idle.join(request.worker, request.kind, answer.wait_us, candidates.waits_for_token)
  else
    idle.leave(request.worker, request.kind)
  end
  return answer, payloads
end)
