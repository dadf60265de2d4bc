#!lua flags=allow-oom
-- The upkeep that no single job asks for. Any worker or dispatcher runs it. Every part is
-- bounded, and the long ones go on from a cursor in the next sweep.
--
-- Request  last_sweep_ms, when this process last swept; is_urgent, to do it all even if another
--          process just did
-- Reply    now_ms, lease_ms; is_behind if work is left; is_in_grace; laps, how often every lane
--          has been looked at; is_large if a lap takes several sweeps; must_extend;
--          has_provider_batches
-- include jobs/relatives/batch_upkeep
-- include jobs/records/byte_cap
-- include jobs/running/workers
-- include jobs/waiting/hosts
-- include jobs/records/index_upkeep
-- include jobs/running/reaper
-- include jobs/running/setback
-- include jobs/relatives/dependencies
-- include jobs/waiting/rejudge

local EVERY_MS = 180
local BATCH = 20
-- With work left over, the next sweep comes at once, so each can look at less.
local MOST_LANES, MOST_LANES_IF_BEHIND = 20, 8
local MOST_PAUSES = request.is_urgent and 100 or 500
local MOST_PROVIDERS = 20
local MOST_ENDED = policy.global.max_ended_jobs or 100000

local state = to_map(call("HGETALL", KEY.SWEEP))
local answer = { now_ms = now_ms, lease_ms = policy.lease_ms }

local function did(count)
  if count >= BATCH then answer.is_behind = true end
end

local function expire_jobs()
  local ids = deadlines.take_passed(BATCH)
  for _, id in ipairs(ids) do
    local job = record.load(id)
    if job and job.state == "waiting" then
      ending.expire(job)
    elseif job and job.state == "tracking" then
      executions.request_stop(job, "expired", "its deadline passed while it was with the provider")
    end
  end
  did(#ids)
end

-- Returns whether work is left.
local function drop_what_is_old()
  -- A policy that is lost may have kept more than the defaults do.
  if policy.problem and state.had_policy then return false end
  state.had_policy = not policy.problem and 1 or nil
  events.trim(2 * MOST_ENDED)
  -- Until its chore is done, nothing says that a job needs those that it is to wait for.
  if chores.exist() then return true end
  local is_behind = batch_upkeep.step()
  is_behind = dropping.enforce(MOST_ENDED, BATCH) or is_behind
  is_behind = byte_cap.enforce(BATCH) or is_behind
  return dropping.review_spared(BATCH) or is_behind
end

local function follow_pauses(some_providers)
  pause.notice("global")
  for _, provider in ipairs(some_providers) do
    pause.notice("provider:" .. provider)
  end
  local scopes
  state.key_cursor, scopes = pause.scan(state.key_cursor or 0, 100)
  for _, scope in ipairs(scopes) do
    pause.notice(scope)
  end

  local step = call("HSCAN", KEY.PAUSES, state.pause_cursor or 0, "COUNT", MOST_PAUSES)
  local known, keys, lifted = step[2], {}, 0
  for i = 1, #known, 2 do
    keys[#keys + 1] = pause.key(known[i])
  end
  if keys[1] and call("EXISTS", unpack(keys)) < #keys then
    for i = 1, #known, 2 do
      if lifted < BATCH and not pause.read(known[i]) then
        lifted = lifted + 1
        pause.notice_end(known[i])
        waiting.reconsider(known[i])
      end
    end
  end
  did(lifted)
  if lifted < BATCH then state.pause_cursor = step[1] end
  answer.is_large = step[1] ~= "0"
end

-- Drops ids that stayed in a lane's RQ queue after their jobs left, and obeys `rq requeue`.
local function drop_tombstones(lane, most)
  if rq.length(lane.name) <= lanes.size(lane) then return 0 end
  for dropped = 0, most - 1 do
    local id = rq.head(lane.name)
    local job = id and record.load(id)
    if
      not id or (job and job.state == "waiting" and job.origin == lane.name and not job.lt_due)
    then
      return dropped
    end
    rq.pop(lane.name)
    if job and job.state == "failed" and job.status == "queued" then ending.run_again(job) end
  end
  return most
end

-- `apply` moves the jobs of a handler that has moved. This goes on if it was cut off.
local function follow_handlers(lane, most)
  for moved = 0, most - 1 do
    local id = lanes.head(lane)
    local job = id and record.load(id)
    if not (job and job.state == "waiting" and waiting.follow(job)) then return moved end
  end
  return most
end

local function tend_lanes()
  local most = answer.is_behind and MOST_LANES_IF_BEHIND or MOST_LANES
  local names = lanes.named("(" .. (state.lane_cursor or ""), "+", most)
  local dropped = 0
  for _, name in ipairs(names) do
    local lane = record.lane(name)
    dropped = dropped + follow_handlers(lane, 2 * BATCH - dropped)
    lanes.review(lane)
    dropped = dropped + drop_tombstones(lane, 2 * BATCH - dropped)
    if
      lanes.size(lane) == 0
      and rq.length(name) == 0
      and not rq.trim_registries(name, { "finished", "failed", "canceled" }, BATCH)
    then
      lanes.forget(lane)
    end
  end
  did(dropped)
  state.lane_cursor = #names == most and names[most] or ""
  if #names < most then
    state.laps = (state.laps or 0) + 1
  else
    answer.is_large = true
  end
end

local function recall_jobs_set_aside()
  for _, scope in ipairs(lines.some_scopes_of_jobs(4)) do
    local is_lock, handler = scope:find("^lock:"), concurrency.reviewed_handler(scope)
    if handler then branches.close_if_orphaned(handler) end
    if is_lock and not concurrency.is_full(scope) or not is_lock and policy.entry(scope) then
      waiting.reconsider(scope)
    end
  end
end

-- No claim comes by a job that waits for others, so nothing else would miss its record.
local function end_damaged_deferred_jobs()
  local step = call("HSCAN", KEY.DEFERRED, state.deferred_cursor or 0, "COUNT", BATCH)
  local ended = 0
  for id, lane_name in pairs(to_map(step[2])) do
    if ended < BATCH and redis.pcall("HEXISTS", rq.key("job", id), "origin") ~= 1 then
      local job = record.load_or_replace(id, lane_name, "waiting")
      job.lt_deferred, ended = 1, ended + 1
      ending.finish_waiting(job, "failed", "its record in Redis was deleted or damaged", true)
    end
  end
  did(ended)
  if ended < BATCH then state.deferred_cursor = step[1] end
end

-- Returns whether any of the page moved, and the place after which the next page begins.
local function move_page(pool, member, after)
  local page, has_moved = following.movable(pool, member, after, BATCH), false
  for i = 1, #page, 2 do
    local job = record.load(page[i])
    if job and job.state == "waiting" and job.lt_handler == member then
      has_moved = waiting.follow(job) or has_moved
    else
      following.forget_movable(pool, member, page[i])
    end
  end
  if has_moved and page[2 * BATCH] then answer.is_behind = true end
  return has_moved, page[2 * BATCH]
end

-- No claim comes by the jobs of a member that cannot work. Its oldest go first. If those stay,
-- others may still move for reasons of their own, so a cursor goes round the rest.
local function move_pooled_jobs(pool)
  for _, member in ipairs(policy.limits["handler:" .. pool].members or {}) do
    local has_moved, after = move_page(pool, member, "0")
    if after and not has_moved then
      local cursor = "movable " .. pool .. " " .. member
      state[cursor] = select(2, move_page(pool, member, state[cursor] or after)) or after
    end
  end
end

-- Keeps the list of providers that claims look at. Nobody tells us of a stock producer's job.
local function note_providers_in_use()
  local in_use = {}
  for _, provider in ipairs(providers.in_use()) do
    in_use[provider] = true
  end
  for _, provider in ipairs(call("SMEMBERS", KEY.PROVIDERS)) do
    local has_work = call("EXISTS", rq.key("queue", provider), polls.key(provider)) > 0
    if not in_use[provider] then
      if has_work then
        providers.note_in_use(provider)
        wake_workers()
      end
    elseif not has_work and concurrency.active("provider:" .. provider) == 0 then
      local plain, exempt = lines.prefixes(provider)
      if not (lines.exist_at(plain) or lines.exist_at(exempt)) then
        providers.note_idle(provider)
      end
    end
  end
end

local function tend_provider(provider)
  local has_stock = record.has_stock(provider)
  if has_stock then rq.trim_registries(provider, { "finished", "failed" }, BATCH) end
  local stock = has_stock and rq.head(provider) and record.lane(provider)
  if backlog.note_shut(provider, stock) then return end

  local scope = "provider:" .. provider
  if policy.problem or policy.entry(scope) or concurrency.active(scope) > 0 then return end
  if lanes.named("[" .. provider .. ".", "(" .. provider .. "/", 1)[1] then return end
  providers.forget(provider)
end

return reply(function()
  local has_expired, may_reap = reaper.run(state, request.last_sweep_ms)
  answer.is_behind, answer.is_in_grace = has_expired and may_reap, has_expired and not may_reap
  -- After a loss of data, a job that expired or took a new place in line would escape the review.
  local is_reviewed = not setback.review()
  if is_reviewed then expire_jobs() end
  if not is_reviewed or chores.exist() and dependencies.work() then answer.is_behind = true end

  local is_due = math.abs(now_ms - (tonumber(state.tended_ms) or 0)) >= EVERY_MS
  if is_reviewed and (is_due or request.is_urgent) then
    state.tended_ms = now_ms
    local some_providers = call("SRANDMEMBER", KEY.PROVIDERS, MOST_PROVIDERS)
    if not rejudge.step(MOST_LANES) then answer.is_behind = true end
    did(waiting.promote(BATCH))
    if drop_what_is_old() then answer.is_behind = true end
    did(hosts.give_up_on_absent(BATCH))
    if index_upkeep.step(state) then answer.is_behind = true end
    follow_pauses(some_providers)
    tend_lanes()
    recall_jobs_set_aside()
    end_damaged_deferred_jobs()
    for _, pool in ipairs(policy.global.moving_pools or {}) do
      move_pooled_jobs(pool)
    end
    note_providers_in_use()
    for _, provider in ipairs(some_providers) do
      tend_provider(provider)
    end
    hold.forget_ended()
    if may_reap then
      for _, worker in ipairs(select(2, workers.read())) do
        workers.remove(worker)
      end
    end
  end

  for field, value in pairs(state) do
    call("HSET", KEY.SWEEP, field, value)
  end
  answer.laps = tonumber(state.laps) or 0
  answer.has_provider_batches = call("EXISTS", KEY.PROVIDER_BATCHES) == 1
  answer.must_extend = policy.global.extend_at_ms and policy.global.extend_at_ms <= now_ms
  return answer
end)
