#!lua flags=allow-oom
-- Delete an ended job at a person's word, and note it for those who erase the copies of its text.
-- Neither its batch nor an undelivered receipt keeps it, since those are among the copies.
--
-- Request  id; if_version; is_asking, to change nothing; by and summary, to audit, with a token
-- Reply    is_deleted, or has_chores if those come first. To one who asks: job, is_in_use, head, and
--          hangers (its children and its reply); false if there is no such job
-- replica awaited
-- include jobs/records/dropping
-- include jobs/relatives/dependencies

-- A host that has been away for longer finds its workspaces too old, and removes them unasked.
local REMEMBERED_MS = 365 * 86400000

local function describe(job)
  local hangers = call("LRANGE", KEY.CHILDREN .. job.id, 0, -1)
  hangers[#hangers + 1] = job.lt_reply
  local head, fields = keeping.head_of(job), record.export(job)
  fields.version = history.version(job)
  return {
    job = fields,
    is_in_use = keeping.is_in_use(job) and true,
    head = head and head.id,
    hangers = hangers,
  }
end

-- Whatever runs above a job finds in it what it has paid for.
local function has_live_head(job)
  local head = keeping.head_of(job)
  return head and (not head.lt_ended or has_live_head(head))
end

local function tell_hosts(job)
  local _, session = pcall(cjson.decode, job and job.lt_session or "{}")
  call("ZREMRANGEBYSCORE", KEY.DELETED, "-inf", digits(now_ms - REMEMBERED_MS))
  call("ZADD", KEY.DELETED, digits(now_ms), request.id)
  if type(session.id) == "string" then call("ZADD", KEY.DELETED, digits(now_ms), session.id) end
  call("HINCRBY", KEY.SWEEP, "deletions", 1)
end

local function delete(job)
  local names, head = indexes.batches_of(job) or "", keeping.head_of(job)
  call("HSET", KEY.UNERASED, job.id, names)
  if job.lt_execution or job.lt_session then tell_hosts(job) end
  for name in names:gmatch("%S+") do
    call("SREM", batches.members_key(name), job.id)
  end
  if head then call("SREM", KEY.KEEPERS .. head.id, job.id) end
  dropping.drop(job, true)
end

return reply(function()
  local job = record.load(request.id)
  if request.is_asking then return job and describe(job) end
  if request.summary and call("SET", KEY.AUDITED .. request.token, 1, "NX", "EX", 3600) then
    audit("delete", "jobs", request.by, request.summary)
  end
  -- It was dropped before, or this was sent twice.
  if not job then
    call("HSETNX", KEY.UNERASED, request.id, request.batch or "")
    tell_hosts()
    return { is_deleted = true }
  end
  -- Until its chore is done, nothing says that a job needs those that it is to wait for.
  if chores.exist() and dependencies.work() then return { has_chores = true } end
  local is_needed = keeping.is_in_use(job) or keeping.has_keeper(job) or has_live_head(job)
  if is_needed or history.version(job) ~= request.if_version then return {} end
  delete(job)
  return { is_deleted = true }
end)
