-- Which members of a pool can work, and which of them a waiting job should be at.
--
-- A job remembers two things of each member that it has tried: in `lt_needs:MEMBER` what its call
-- would have cost there, and in `lt_outage:MEMBER` when it met an outage. Without them it would go
-- back and forth between members that look fit to the rules.
-- include admission/rules
-- include jobs/records/record
-- include jobs/waiting/fitness

local pools = {}
do
  local OUTAGE_AVOIDED_MS = 60000

  local function entry_of(name) return policy.entry("handler:" .. name) or {} end

  -- Whether a pause, a hold or a breaker keeps a member from working.
  pools.is_shut = once(function(name)
    local member = entry_of(name)
    if not member.provider then return true end
    local who = scopes_of(member.provider, member.account, "default")
    local blockers = rules.check_account(rules.check_provider({}, who.provider), who)
    for _, found in ipairs(rules.check_others(blockers, member.others)) do
      if not found.is_brief and found.code ~= "peak" and found.scope ~= "global" then
        return true
      end
    end
  end)

  -- The member with the fewest jobs, of those that `is_out` does not rule out.
  function pools.least_active(members, is_out)
    local best, least
    for _, name in ipairs(members) do
      local load = counts.get(KEY.POOLED, name)
      if not is_out(name) and (not best or load < least) then
        best, least = name, load
      end
    end
    return best
  end

  local function first(members, is_out)
    for _, name in ipairs(members) do
      if not is_out(name) then return name end
    end
  end

  -- A job in a later stage, or a reply, goes on from what only its own handler knows. A parked
  -- agent's work is in its folder, where another agent can take it up.
  function pools.may_take_over(name, job)
    if name == job.lt_handler then return true end
    if job.lt_then or job.lt_replies_to then return false end
    return not job.lt_resumes or entry_of(name).is_agent or false
  end

  -- Of the fields with which a job goes back in line, writes those that decide its member.
  function pools.note_progress(job, fields)
    record.set(
      job,
      { lt_needs = fields.lt_needs, lt_parks = fields.lt_parks, lt_then = fields.lt_then }
    )
    fields.lt_needs = nil
  end

  function pools.note_outage(job) record.set(job, { ["lt_outage:" .. job.lt_handler] = now_ms }) end

  local function has_met_outage(job, name)
    return now_ms - (tonumber(job["lt_outage:" .. name]) or 0) < OUTAGE_AVOIDED_MS
  end

  local function lacks_budget(job, name)
    local member = entry_of(name)
    local scope = "provider:" .. member.provider
    local cost = job.lt_cost or member.cost or policy.limits[scope].default_cost
    local needs = name == job.lt_handler and job.lt_needs or tonumber(job["lt_needs:" .. name])
    local blockers = budget.check_spent({}, scope, cost)
    if needs then budget.check_spent(blockers, job["lt_needs_at:" .. name] or scope, needs) end
    return blockers[1]
  end

  local function cannot_work_on(job, name)
    return pools.is_shut(name)
      or not pools.may_take_over(name, job)
      or has_met_outage(job, name)
      or lacks_budget(job, name)
      or fitness.is_unserved(entry_of(name).provider, name, job.lt_resumes and job.lt_host)
  end

  -- Whether waiting for the end of the member's peak would make the job miss its `by`.
  local function is_late_at(job, name)
    -- One that may start in a peak need not leave for it, but is not taken into one either.
    if not (job.lt_peak_from or job.lt_by and name ~= job.lt_handler) then return false end
    local from_ms = math.max(now_ms, job.lt_due or 0)
    local opening_ms = peak.next_opening(entry_of(name).provider, from_ms) or math.huge
    return opening_ms > math.max(from_ms, job.lt_peak_from or 0)
  end

  -- The member that a job of a pool whose jobs move should be at; nil if none can work on it.
  function pools.member_for(job)
    local pool = entry_of(job.lt_pool)
    if not pool.moves then return nil end
    -- Only work that has not begun goes back to an earlier member.
    local stays = not pool.is_ordered or job.lt_parks or job.lt_resumes
    local function choose(is_out)
      if stays and not is_out(job.lt_handler) then return job.lt_handler end
      return (pool.is_ordered and first or pools.least_active)(pool.members, is_out)
    end
    local function is_out(name) return cannot_work_on(job, name) end
    -- If it is late everywhere, it runs at a peak's price.
    return choose(function(name) return is_out(name) or is_late_at(job, name) end) or choose(is_out)
  end
end
