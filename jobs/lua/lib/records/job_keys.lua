-- The keys that die with a job. Any key that is named after one job belongs in this list.
-- include jobs/rq/rq

local job_keys = {}
do
  -- A stock RQ job has only the first three, and perhaps a board.
  function job_keys.of(id)
    return {
      rq.key("job", id),
      rq.key("results", id),
      KEY.LOG .. id,
      KEY.BOARD .. id,
      KEY.AWAITED .. id,
      KEY.CHILDREN .. id,
      KEY.INPUTS .. id,
      KEY.JOURNAL .. id,
      KEY.KEEPERS .. id,
      KEY.SHARED .. "family:" .. id,
      KEY.WAITERS .. id,
      rq.dependencies_key(id),
    }
  end

  function job_keys.of_stock(job)
    return { unpack(job_keys.of(job.id), 1, job.lt_has_board and 4 or 3) }
  end
end
