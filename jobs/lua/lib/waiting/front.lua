-- The job whose turn it is at a provider, found without a write, for `why` and `status`.
-- include jobs/waiting/lanes

local front = {}
do
  -- Claims clear away what is blocked, so the job is near the front.
  local FEW = 4

  local function head_if_free(lane)
    local id = lane.is_stock and rq.head(lane.name) or lanes.head(lane)
    local job = id and record.load(id)
    if not job or rules.check_account({}, lane)[1] then return nil end
    local demand = record.demand(job)
    if lane.is_stock then job.lt_seq = rq.parse_us(job.enqueued_at) end
    return not lanes.blocker(job, demand) and not rules.check_job({}, demand)[1] and job
  end

  function front.job(provider)
    local best = record.has_stock(provider) and head_if_free(record.lane(provider))
    local function accept(name)
      local job = head_if_free(record.lane(name))
      if job and (not best or turns.goes_before(job, best)) then best = job end
      return job
    end
    lines.offer_front(lines.desk(provider), lines.READY, FEW, accept)
    lines.offer_front(lines.desk(provider, true), lines.READY, FEW, accept)
    return best
  end

  -- Adds what the job at the front waits for, and with it all the others.
  function front.check(blockers, job)
    for _, blocker in ipairs(rules.check_turn({}, job.lane, record.demand(job))) do
      blocker.ahead = job.id
      blockers[#blockers + 1] = blocker
    end
    return blockers
  end
end
