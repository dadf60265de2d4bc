#!lua
-- What a running job asks for itself. Only its present execution may.
-- Request  job, execution, action, and what the action takes
-- Reply    value, or a problem
-- include jobs/records/record
-- include jobs/running/reservations

local MOST_NAMES = 100
local actions = {}

local function board_of(job) return KEY.BOARD .. (job.lt_root or job.id) end

function actions.read_board(job) return { value = to_map(call("HGETALL", board_of(job))) } end

function actions.write_board(job)
  local key, first = board_of(job), record.load(job.lt_root or job.id)
  if not request.json then return { value = call("HDEL", key, request.name) } end
  if call("HLEN", key) >= MOST_NAMES and call("HEXISTS", key, request.name) == 0 then
    return { problem = "a board may have " .. MOST_NAMES .. " names" }
  end
  call("HSET", key, request.name, request.json)
  -- It goes with the family's first job, unless that one's record was lost.
  if first and not first.lt_has_board then record.set(first, { lt_has_board = 1 }) end
  if not first then call("PEXPIRE", key, digits(policy.retention_ms)) end
  return {}
end

function actions.progress(job)
  record.set(job, { lt_progress = request.json })
  return {}
end

function actions.children(job)
  local first, last = job.lt_stage_from or 0, (job.lt_stage_to or 0) - 1
  return { value = first <= last and call("LRANGE", KEY.CHILDREN .. job.id, first, last) or {} }
end

-- A page of results. Those of a job that goes on after its children are theirs.
function actions.inputs(job)
  local ids, last = {}, request.from + request.count
  if job.lt_then then
    local first, size = job.lt_stage_from or 0, (job.lt_stage_to or 0) - (job.lt_stage_from or 0)
    if request.from < size then
      ids = call(
        "LRANGE",
        KEY.CHILDREN .. job.id,
        first + request.from,
        first + math.min(last, size) - 1
      )
    end
  elseif job.dependency_ids then
    local all = cjson.decode(job.dependency_ids)
    ids = { unpack(all, request.from + 1, math.min(#all, last)) }
  end
  local results, size = {}, 0
  for i, id in ipairs(ids) do
    results[i] = call("HGET", KEY.INPUTS .. job.id, id) or ""
    size = size + #results[i]
    if size > 1000000 then break end
  end
  return { value = results }
end

return reply(function()
  local reservation, job = reservations.find(request.job), record.load(request.job)
  if not (job and reservation and reservation.fence == request.execution) then
    return { problem = "the job is over" }
  end
  return actions[request.action](job)
end)
