#!lua flags=no-writes
-- Ask the rules about one job, as a claim would, and write nothing.
-- Request  id
-- Reply    the job, its blockers, how many are ahead in its lane and the id of the first, or of
--          one in another lane; earliest_ms, the workers; false if no such job
-- include jobs/money/provider_batches
-- include jobs/records/history
-- include jobs/running/workers
-- include jobs/waiting/front
-- include jobs/waiting/hosts
-- include jobs/running/reservations
-- include jobs/waiting/waiting

local function count_ahead(job)
  local lane = job.lane
  if not lane.is_stock then return lanes.position(lane, job.id) or 0 end
  return job.status == "queued" and (rq.position(lane.name, job.id) or rq.length(lane.name) - 1)
    or 0
end

local function head_of(lane)
  local id = lane.is_stock and rq.head(lane.name) or lanes.head(lane)
  return id and record.load(id)
end

-- Names the job that holds a lock, unless thousands are under way.
local function name_holder(blocker)
  local page = call("HSCAN", KEY.RESERVATIONS, 0, "COUNT", 2000)[2]
  for i = 1, #page, 2 do
    if page[i + 1]:find('"' .. blocker.scope .. '"', 1, true) then blocker.holder = page[i] end
  end
end

local function find_dependency(job)
  local key, found = KEY.AWAITED .. job.id, { code = "dependency", jobs = {} }
  found.count, found.cause = call("ZCARD", key), job.lt_then and "children" or "after"
  for i, id in ipairs(call("ZRANGE", key, 0, 4)) do
    local other = sessions.outcome_of(record.load(id))
    found.jobs[i] = { id = other and other.id or id, state = other and other.state or "gone" }
    if not other or other.lt_ended then
      found.needs_person = not other or other.state ~= "succeeded" or found.needs_person
    end
  end
  return found
end

-- The job that the provider starts next, if that is another one and goes before this.
local function first_before(job)
  local first = front.job(job.lane.provider)
  return first and first ~= job and turns.goes_before(first, job) and first or nil
end

-- Jobs that were set aside for a shared cap come back in turn, so one that would fit waits too.
local function check_first_aside(blockers, job, demand)
  local scope = demand.shares and waiting.aside_for(job)
  local first = scope and shares.describe(scope) and front.aside(job.lane, scope)
  if not first or shares.check({}, { scope }, demand.cost)[1] then return end
  for _, blocker in ipairs(shares.check({}, { scope }, record.demand(first).cost)) do
    blocker.ahead = first.id
    blockers[#blockers + 1] = blocker
  end
end

local function find_blockers(job, head, first)
  local lane, demand = job.lane, record.demand(job)
  local blockers = rules.check_provider({}, lane.provider)
  rules.check_account(blockers, lane)
  -- Only a lane's head is judged, so those behind it share its blockers.
  local judged, own = head and record.demand(head) or demand, #blockers
  rules.check_tenant(blockers, lane, judged)
  blockers[#blockers + 1] = lanes.saver_ahead(head or job) or nil
  local count = #blockers
  rules.check_turn(blockers, lane, judged)
  for i = own + 1, head and #blockers or 0 do
    blockers[i].ahead = blockers[i].ahead or head.id
  end
  if #blockers == count and first then front.check(blockers, first) end
  for _, blocker in ipairs(rules.check_job({}, demand)) do
    if blocker.code == "concurrency" then name_holder(blocker) end
    blockers[#blockers + 1] = blocker
  end
  check_first_aside(blockers, job, demand)
  hosts.check(blockers, job)

  local due_ms = job.lt_due
  if lane.is_stock then
    due_ms = job.status == "scheduled" and (rq.due_at_s(lane.name, job.id) or 0) * 1000
  end
  if due_ms and due_ms > now_ms then
    local wait_us = due_ms * 1000 - now_us
    table.insert(blockers, { code = "delayed", wait_us = wait_us, error = job.lt_error })
  elseif lane.is_stock and job.status ~= "queued" then
    table.insert(blockers, { code = "delayed", cause = job.status })
  end
  return blockers
end

-- Rates, caps and budgets will have changed by the time that a deferred job is released.
local LASTING = { paused = true, no_policy = true, hold = true, breaker = true }

local function blockers_of_deferred(job)
  local blockers, found = { find_dependency(job) }, rules.check_provider({}, job.lane.provider)
  local demand = record.demand(job)
  rules.check_account(found, job.lane)
  rules.check_tenant(found, job.lane, demand)
  for _, blocker in ipairs(rules.check_job(found, demand)) do
    if blocker.code == "paused" then pause.describe(blocker) end
    blockers[#blockers + 1] = LASTING[blocker.code] and blocker or nil
  end
  local wait_us = (job.lt_not_before or 0) * 1000 - now_us
  if wait_us > 0 then blockers[#blockers + 1] = { code = "delayed", wait_us = wait_us } end
  return blockers
end

-- A lower bound: when the timed blockers are over and the peak table allows.
local function earliest_ms(job, blockers, ahead)
  local at_ms = now_ms
  for _, blocker in ipairs(blockers) do
    if blocker.code == "peak" then
      if job.lt_peak_from then
        blocker.wait_us =
          math.min(blocker.wait_us or math.huge, math.max(0, job.lt_peak_from * 1000 - now_us))
      end
    elseif blocker.wait_us then
      at_ms = math.max(at_ms, now_ms + math.ceil(blocker.wait_us / 1000))
    elseif blocker.needs_person then
      return nil
    end
  end
  local function open_from(from_ms)
    if job.lane.allow_peak then return from_ms end
    local opening_ms = peak.next_opening(job.lane.provider, from_ms)
    if not job.lt_peak_from then return opening_ms end
    return math.min(opening_ms or math.huge, math.max(from_ms, job.lt_peak_from))
  end
  local limits = policy.limits[job.lane.provider_scope]
  at_ms = open_from(at_ms)
  if at_ms and limits.qps and ahead >= limits.burst then
    at_ms = open_from(at_ms + math.floor((ahead + 1 - limits.burst) / limits.qps * 1000))
  end
  return at_ms
end

-- What a running job's call last waited for. A waiting call asks every two seconds at least.
local function blockers_of_call(job)
  local waits = (reservations.find(job.id) or {}).waits
  if not waits or now_ms - waits.at_ms > 5000 then return {} end
  for _, blocker in ipairs(waits.blockers) do
    blocker.wait_us = blocker.wait_us
      and math.max(0, blocker.wait_us - (now_ms - waits.at_ms) * 1000)
  end
  return waits.blockers
end

local function blockers_of_poll(job)
  if policy.problem or not job.lt_handler or record.handler(job).can_track then
    return provider_batches.describe(reservations.find(job.id) or {})
  end
  return { { code = "no_policy", scope = "handler:" .. job.lt_handler, cause = "cannot_track" } }
end

return reply(function()
  local job = record.load(request.id)
  if not job then return false end
  local answer = { job = history.export(job), now_ms = now_ms, blockers = {}, ahead = 0 }
  if job.state == "running" then answer.blockers = blockers_of_call(job) end
  if job.state == "tracking" then answer.blockers = blockers_of_poll(job) end
  answer.workers = workers.read()
  if job.state ~= "waiting" then return answer end

  if job.lt_deferred then
    answer.blockers = blockers_of_deferred(job)
    answer.earliest_ms = earliest_ms(job, answer.blockers, 0)
    return answer
  end
  answer.ahead = count_ahead(job)
  local head, first = answer.ahead > 0 and head_of(job.lane), first_before(job)
  answer.first = (head or first or {}).id
  answer.blockers = find_blockers(job, head, first)
  for _, blocker in ipairs(answer.blockers) do
    if blocker.code == "paused" then pause.describe(blocker) end
  end
  answer.earliest_ms = earliest_ms(job, answer.blockers, answer.ahead)
  return answer
end)
