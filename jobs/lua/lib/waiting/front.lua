-- The job whose turn it is at a provider, found without a write, for `why` and `status`.
-- include jobs/waiting/lanes

local front = {}
do
  -- Claims clear away what must wait, so the job is near the front.
  local FEW = 4

  local function head_if_free(lane)
    local id = lane.is_stock and rq.head(lane.name) or lanes.head(lane)
    local job = id and record.load(id)
    if not job or rules.check_account({}, lane)[1] then return nil end
    local demand = record.demand(job)
    if lane.is_stock then job.lt_seq = rq.parse_us(job.enqueued_at) end
    return not lanes.tenant_blocker(job, demand) and not rules.check_job({}, demand)[1] and job
  end

  function front.job(provider)
    local best = record.has_stock(provider) and head_if_free(record.lane(provider))
    local function accept(name)
      local job = head_if_free(record.lane(name))
      if job and (not best or turns.goes_before(job, best)) then best = job end
      return job
    end
    for _, prefix in ipairs({ lines.prefixes(provider) }) do
      lines.offer_front(prefix, lines.READY.scope, FEW, accept)
    end
    return best
  end

  -- The first of the jobs that are set aside for a scope, in the line that this lane's would be in.
  function front.aside(lane, scope)
    local best
    lines.offer_front(lane.line_prefix, scope, FEW, function(member)
      local job = record.load(select(2, lines.parse(member)))
      if job and (not best or turns.goes_before(job, best)) then best = job end
      return job
    end)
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
