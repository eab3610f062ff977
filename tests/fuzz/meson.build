# Other builds only compile them, so that they are linted and cannot rot.
foreach name : ['config', 'manifest', 'safetensors']
  if get_option('fuzz')
    executable(name, name + '.c', dependencies: core, link_args: '-fsanitize=fuzzer')
  else
    static_library('fuzz_' + name, name + '.c', dependencies: core.partial_dependency(compile_args: true, includes: true))
  endif
endforeach
