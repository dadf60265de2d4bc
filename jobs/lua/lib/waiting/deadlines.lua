-- The jobs that expire if they have not started, or come back from their provider, by some time.
-- include store/base

local deadlines = {}
do
  function deadlines.watch(job) call("ZADD", KEY.DEADLINES, job.lt_deadline, job.id) end

  function deadlines.forget(id) call("ZREM", KEY.DEADLINES, id) end

  -- The ids of some whose time has passed. They are watched no longer.
  function deadlines.take_passed(most)
    local ids = due(KEY.DEADLINES, most)
    if ids[1] then call("ZREM", KEY.DEADLINES, unpack(ids)) end
    return ids
  end
end
