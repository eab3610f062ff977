test_sources += []
test_sources += files('config_test.c')
configure_file(
  output: 'paths.h',
  configuration: {'REAL_CONFIGS': '"@0@/../shared/configs"'.format(meson.project_source_root())},
)
