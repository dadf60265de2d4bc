-- Where a job's work is, and the branches that wait for a review.
--
-- `lt_place` is JSON that names the workspace and the branch. `lt_review` is "open" while the job's
-- branch waits for a review, and then "kept" or "dropped". Jobs that go on in one worktree share
-- its branch, and one review answers for them all.
-- include jobs/records/record

local branches = {}
do
  local function decode(json)
    local _, value = pcall(cjson.decode, json or "")
    return type(value) == "table" and value or {}
  end

  function branches.place(job) return decode(job.lt_place) end

  function branches.find(name) return decode(call("HGET", KEY.BRANCHES, name)) end

  function branches.open(job)
    local name = branches.place(job).branch
    if not name or job.lt_review == "open" then return end
    local branch = branches.find(name)
    branch.handler, branch.jobs = branch.handler or job.lt_handler or "", branch.jobs or {}
    table.insert(branch.jobs, job.id)
    call("HSET", KEY.BRANCHES, name, cjson.encode(branch))
    call("SADD", KEY.UNREVIEWED .. branch.handler, name)
    record.set(job, { lt_review = "open" })
  end

  -- Returns the branch's jobs, and the handler that now has room for one more.
  function branches.close(name, decision)
    local branch, jobs = branches.find(name), {}
    for _, id in ipairs(branch.jobs or {}) do
      local job = record.load(id)
      if job then record.set(job, { lt_review = decision }) end
      jobs[#jobs + 1] = job or nil
    end
    call("HDEL", KEY.BRANCHES, name)
    call("SREM", KEY.UNREVIEWED .. (branch.handler or ""), name)
    return jobs, branch.handler
  end

  -- Nobody can review a branch whose jobs' records were deleted, so it must not hold others back.
  function branches.close_if_orphaned(handler)
    local name = call("SRANDMEMBER", KEY.UNREVIEWED .. handler)
    if not name then return end
    for _, id in ipairs(branches.find(name).jobs or {}) do
      if record.load(id) then return end
    end
    call("HDEL", KEY.BRANCHES, name)
    call("SREM", KEY.UNREVIEWED .. handler, name)
  end

  -- An execution has reported. A branch that it has left with nothing on it needs no review.
  function branches.settle(job, outcome)
    if job.lt_heard then record.set(job, { lt_heard = false }) end
    if not outcome.place then
      if outcome.state == "unknown" then return branches.open(job) end
      -- Its outcome names any workspace, and it may not have got as far as an earlier worktree.
      if job.lt_place and not branches.place(job).branch then
        record.set(job, { lt_place = false })
      end
      return nil
    end
    record.set(job, { lt_place = outcome.place })
    if outcome.has_changes then return branches.open(job) end
    if job.lt_review then record.set(job, { lt_review = false }) end
    branches.close(outcome.branch, false)
  end
end
