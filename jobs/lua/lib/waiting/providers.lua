-- The providers that a claim looks at: of all that are known, those that may have work.
-- include store/base

local providers = {}
do
  -- Stock producers tell nobody. With more providers than this, the sweep looks for their jobs.
  local FEW = 8

  local note_in_use, noted = once(function(provider) return call("SADD", KEY.IN_USE, provider) end)
  providers.note_in_use = note_in_use

  function providers.to_ask()
    local some = call("SRANDMEMBER", KEY.PROVIDERS, digits(FEW + 1))
    return #some <= FEW and some or providers.in_use()
  end

  function providers.register(provider) call("SADD", KEY.PROVIDERS, provider) end

  function providers.note_idle(provider)
    noted[provider] = nil
    call("SREM", KEY.IN_USE, provider)
  end

  function providers.forget(provider)
    providers.note_idle(provider)
    call("SREM", KEY.PROVIDERS, provider)
  end

  function providers.in_use() return call("SMEMBERS", KEY.IN_USE) end
end
