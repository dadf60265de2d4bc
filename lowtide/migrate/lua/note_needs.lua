#!lua
-- Note what some jobs need, and leave it to the sweep to drop them. The releases let them expire.
-- Doing it twice changes nothing.
--
-- Request  ids; batch, if they are jobs that this one has borrowed
-- include jobs/relatives/batch_filling
-- include jobs/records/job_keys
-- include jobs/records/keeping

local IS_ENDED = { succeeded = true, failed = true, canceled = true, expired = true }

-- Only a parent that had a max_cost when it spawned had a count of what its family has spent.
local function count_for_family(job, parent)
  local scope = "family:" .. parent.id
  if not (job.lt_shares or ""):find(scope, 1, true) then
    if not shares.exists(scope) then shares.open(scope, { job = parent.id }) end
    shares.add({ scope }, "spent", record.spent_since_asked(job))
    record.set(job, { lt_shares = (job.lt_shares and job.lt_shares .. " " or "") .. scope })
  end
  local above = parent.lt_parent and record.load(parent.lt_parent)
  if above then count_for_family(job, above) end
end

local function note(job)
  local since_us = IS_ENDED[job.lt_state or ""]
    and call("ZSCORE", record.index(job.lt_state), job.id)
  if since_us then call("ZADD", KEY.DROP_ORDER .. job.lt_state, since_us, job.id) end
  if job.lane.is_stock then return end

  for _, key in ipairs(job_keys.of(job.id)) do
    call("PERSIST", key)
  end
  keeping.hold_head(job)
  local spawned = (job.lt_children or 0) - (job.lt_stage_to or 0)
  if spawned > 0 then record.set(job, { lt_spawned = spawned }) end
  local parent = job.lt_children and job or job.lt_parent and record.load(job.lt_parent)
  if parent then count_for_family(job, parent) end
end

return reply(function()
  for _, id in ipairs(request.ids) do
    local job = record.load(id)
    if job and request.batch then
      batch_filling.lend(job, request.batch)
    elseif job then
      note(job)
    end
  end
  return true
end)
