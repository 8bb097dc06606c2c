/* The providers that can be imitated, and the choice of one. */
#include "strict.h"

static const struct profile profiles[] = {
    {"mlx5", .max_sge = 10, .max_inline_bytes = 828, .rounds_inline_up = true,
     .runs_at_400_gbps = true},
    {"mlx4", .max_sge = 32, .max_inline_bytes = 1024},
    {"irdma", .max_sge = 13, .max_inline_bytes = 101, .defers_second_arm = true,
     .lacks_atomics = true},
    {"bnxt_re", .max_sge = 6, .max_inline_bytes = 96},
    {"qedr", .max_sge = 4, .max_inline_bytes = 256},
    {"erdma", .max_sge = 6, .max_inline_bytes = 96, .echoes_inline = true},
    {"mana", .max_sge = 30, .echoes_inline = true, .ignores_inline_flag = true,
     .sends_only_in_rts = true},
};

const struct profile *profile;
const char *directory;

__attribute__((constructor)) static void read_environment(void)
{
    const char *name = getenv("STRICT_PROFILE") ?: "", *path = getenv("STRICT_DIR");
    for (size_t i = 0; i < sizeof profiles / sizeof *profiles; i++)
        if (!strcmp(name, profiles[i].name))
            profile = &profiles[i];
    if (!profile)
        die("STRICT_PROFILE is \"%s\", not mlx5, mlx4, irdma, bnxt_re, qedr, erdma or mana", name);
    if (!path || !(directory = realpath(path, NULL)))
        die("STRICT_DIR must name a directory");
}
