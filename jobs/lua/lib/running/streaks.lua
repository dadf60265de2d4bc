-- Whose fault a server's error or an unknown refusal is.
--
-- One bad request can cause either, so the provider is held only when several jobs in a row have
-- met the same. A job that goes back steps aside for a while, to let others show whose fault it is.
-- include jobs/records/record
-- include jobs/running/troubles
-- include jobs/waiting/pools

local streaks = {}
do
  -- Takes note of an outcome. It may change its state and hold, and add `back_at_ms`.
  -- `who` is what scopes_of gives, for the provider that any refusal came from.
  function streaks.observe(job, outcome, who)
    local wanted = outcome.hold
    local is_served = outcome.has_worked or (outcome.state == "succeeded" and not wanted)
    if is_served and troubles.exist() then troubles.note_served(job.lane) end
    if wanted and wanted.kind == "outage" then
      streaks.weigh_outage(job, outcome, who)
    elseif outcome.early_error then
      streaks.weigh_refusal(job, outcome, who)
    end
  end

  local IN_A_ROW = 3
  local FIRST_HOLD_MS = { outage = 2000, repeated_error = 60000 }
  local FIRST_ASIDE_MS, LONGEST_ASIDE_MS = 1000, 60000
  -- A job is given up after a few tries if the provider serves others, after many if no other
  -- job tries, and after a day if they all fail.
  local FEW_TRIES, MOST_TRIES, LONGEST_DOUBT_MS = 4, 20, 86400000

  -- Returns the streak with this job in it, and whether another job came just before.
  local function extend(scope, error, job)
    local streak = troubles.read("streak " .. scope)
    if streak.error ~= error then streak = { error = error, since_ms = now_ms, jobs = {} } end
    local is_counted, is_another = #streak.jobs >= IN_A_ROW, streak.last ~= job.id
    for _, id in ipairs(streak.jobs) do
      is_counted = is_counted or id == job.id
    end
    if not is_counted then table.insert(streak.jobs, job.id) end
    streak.last = job.id
    troubles.save("streak " .. scope, streak, 0)
    return streak, is_another
  end

  -- Returns false if the job has had its tries.
  local function count_try(job, outcome, streak, is_shared)
    local before = not outcome.has_worked and tonumber(job.lt_doubted)
    local since_ms = before and tonumber(job.lt_doubted_at) or now_ms
    -- The streak was broken meanwhile, or each try gets some way, and pays for that.
    local is_serving = since_ms < streak.since_ms or (job.lt_spent or 0) > 0 and not job.lt_parks
    outcome.is_blameless = is_shared and not is_serving
    local tries = math.max(1, (before or 0) + (outcome.is_blameless and 0 or 1))
    local most = is_serving and FEW_TRIES or MOST_TRIES
    if tries >= most or now_ms - since_ms > LONGEST_DOUBT_MS then
      record.set(job, { lt_doubted = false, lt_doubted_at = false })
      outcome.error = "turned away again and again: " .. (outcome.error or "")
      outcome.state, outcome.is_parked, outcome.needs_person = "failed", nil, true
      return false
    end
    record.set(job, { lt_doubted = tries, lt_doubted_at = since_ms })
    outcome.back_at_ms = now_ms + math.min(FIRST_ASIDE_MS * 2 ^ (tries - 1), LONGEST_ASIDE_MS)
    return true
  end

  local function blame(job, outcome, who, streak, is_another)
    local is_shared = #streak.jobs >= IN_A_ROW and is_another
    local goes_on = outcome.state ~= "put_back" or count_try(job, outcome, streak, is_shared)
    if not (goes_on and is_shared) then return end
    local wanted = outcome.hold
    wanted.duration_ms = FIRST_HOLD_MS[wanted.kind]
    troubles.place_hold(who, wanted, "job " .. job.id)
    local held = hold.find(troubles.scope_of(who, wanted))
    outcome.back_at_ms = outcome.back_at_ms and outcome.back_at_ms - now_ms + held.until_ms
  end

  function streaks.weigh_outage(job, outcome, who)
    outcome.hold.scope = "provider"
    if job.lt_pool then pools.note_outage(job) end
    -- However long an outage lasts, the jobs that run into its hold are not to blame.
    outcome.is_blameless = hold.find(who.provider_scope) and true
    if outcome.is_blameless then return end
    blame(job, outcome, who, extend(who.provider_scope, "outage", job))
  end

  -- The first jobs of a streak simply fail, as a bad request should.
  function streaks.weigh_refusal(job, outcome, who)
    local wanted = { kind = "repeated_error", duration_ms = 0, reason = outcome.error }
    local streak, is_another = extend(troubles.scope_of(who, wanted), outcome.early_error, job)
    if #streak.jobs < IN_A_ROW then return end
    outcome.state, outcome.hold, outcome.retry_in_ms = "put_back", wanted, nil
    outcome.cost, outcome.tokens = 0, 0
    blame(job, outcome, who, streak, is_another)
  end
end
