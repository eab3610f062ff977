test_sources += files(
  'test_activations.c',
  'test_budgets.c',
  'test_call_order.c',
  'test_calls.c',
  'test_compact_state.c',
  'test_config.c',
  'test_faults.c',
  'test_placement.c',
  'test_properties.c',
  'test_reference.c',
  'test_trace.c',
)

header = files('../../include/overspill/overspill.h')
test(
  'header stands alone',
  find_program(cc.cmd_array()[-1]),
  args: ['-std=c99', '-Wall', '-Wextra', '-pedantic', '-Werror', '-fsyntax-only', '-xc', header],
)
# Sanitizers export symbols of their own.
if is_variable('shared') and get_option('b_sanitize') == 'none'
  test('exports', find_program('exports.sh'), args: [shared, header])
endif
