#include "swap/lanes.h"

#include "base/clock.h"
#include "swap/ordering.h"

#include <assert.h>
#include <fenv.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

enum {
    INTERRUPT_POLL_NS = 50 * 1000 * 1000,
};

/* ---- Where the time goes ---- */

double lane_clock(const lane *self) {
    return self->all->timeline ? clock_seconds() : 0;
}

void lane_note_span(const lane *self, const char *name, double start_s) {
    const lanes *all = self->all;
    uint32_t first_track = all->for_ranks ? TIMELINE_RANKS_TRACK : TIMELINE_FIRST_LANE_TRACK;
    timeline_add(all->timeline, first_track + (uint32_t)(self - all->members), name, start_s,
                 lane_clock(self));
}

void lanes_note_wait(lanes *self, osp_wait_cause cause, double start_s) {
    static const char *const names[OSP_WAIT_CAUSES] = {"wait for disk", "wait for copies",
                                                       "wait for ranks", "wait for the update"};
    double now = clock_seconds();
    self->wait_seconds[cause] += now - start_s;
    timeline_add(self->timeline, TIMELINE_CALLER_TRACK, names[cause], start_s, now);
}

/* ---- Under the lock ---- */

static osp_wait_cause cause_of(const lanes *self, const job *work) {
    if (self->for_ranks)
        return OSP_WAIT_RANKS;
    return work->is_update ? OSP_WAIT_UPDATE : work->used_disk ? OSP_WAIT_DISK : OSP_WAIT_COPIES;
}

static job *first_job(lanes *self) {
    job *urgent = TAILQ_FIRST(&self->queues[JOB_URGENT]);
    return urgent ? urgent : TAILQ_FIRST(&self->queues[JOB_BACKGROUND]);
}

/* Lanes with a chunk in hand get cores before lanes that would begin another. */
static bool core_to_spare(const lanes *self) {
    return self->free_cores > self->lanes_wanting_core;
}

static void wake_next(lanes *self) {
    if (self->free_cores > 0 && self->lanes_wanting_core > 0)
        pthread_cond_signal(&self->core_ready);
    if (core_to_spare(self) && first_job(self))
        pthread_cond_signal(&self->work_ready);
}

static void set_core(lane *self, bool held) {
    if (self->has_core == held)
        return;
    self->all->free_cores += held ? -1U : 1U;
    self->has_core = held;
    if (held)
        self->core_since_s = lane_clock(self);
    else
        lane_note_span(self, self->activity, self->core_since_s);
}

static void dequeue(job *work) {
    TAILQ_REMOVE(work->queue, work, link);
    work->queue = NULL;
}

static void enqueue(lanes *self, job *work, job_priority priority) {
    work->queue = &self->queues[priority];
    TAILQ_INSERT_TAIL(work->queue, work, link);
}

static void retire(lanes *self, job *work) {
    self->busy_jobs--;
    self->last_retired = cause_of(self, work);
    work->busy = false;
    pthread_cond_signal(&self->job_done);
}

/* Drops the lock while the task runs. */
static void run_next_task(lane *self, job *work) {
    lanes *all = self->all;
    uint64_t task = work->next++;
    work->begun = true;
    work->running++;
    if (work->next == work->end)
        dequeue(work);
    if (all->failure.status == OSP_OK) {
        set_core(self, true);
        wake_next(all);
        pthread_mutex_unlock(&all->lock);
        self->gate = work->gate;
        self->activity = all->for_ranks    ? "exchange"
                         : work->is_update ? "update"
                                           : "copy and check";
        self->used_disk = false;
        self->scratch = self->own_scratch;
        self->scratch_bytes = lane_scratch_bytes(all->shape);
        osp_status status = work->run(self, work->context, task);
        pthread_mutex_lock(&all->lock);
        error_save(&all->failure, status);
        work->used_disk |= self->used_disk;
        set_core(self, false);
    }
    if (--work->running == 0 && !work->queue)
        retire(all, work);
}

/* ---- Lanes ---- */

static void *lane_main(void *argument) {
    lane *self = argument;
    lanes *all = self->all;
    /* A thread inherits its maker's rounding and denormal modes. */
    fesetenv(FE_DFL_ENV);
    pthread_setname_np(pthread_self(), "overspill");
    /* A refusal, as after the cpuset has changed, costs only locality. */
    sched_setaffinity(0, sizeof all->site.cpus, &all->site.cpus);
    pthread_mutex_lock(&all->lock);
    while (!all->stopping) {
        job *work = first_job(all);
        if (work && core_to_spare(all)) {
            run_next_task(self, work);
        } else {
            wake_next(all);
            pthread_cond_wait(&all->work_ready, &all->lock);
        }
    }
    wake_next(all);
    pthread_mutex_unlock(&all->lock);
    return NULL;
}

char *lane_take_scratch(lane *self, uint64_t bytes) {
    uint64_t taken = round_up(bytes, IO_ALIGNMENT);
    assert(taken <= self->scratch_bytes);
    self->scratch += taken;
    self->scratch_bytes -= taken;
    return self->scratch - taken;
}

void lane_use_all_scratch(lane *self) {
    self->scratch = self->all->staging.memory;
    self->scratch_bytes = self->all->staging.bytes;
}

void lane_yield_core(lane *self) {
    if (!self->has_core)
        return;
    pthread_mutex_lock(&self->all->lock);
    set_core(self, false);
    wake_next(self->all);
    pthread_mutex_unlock(&self->all->lock);
}

void lane_claim_core(lane *self) {
    if (self->has_core)
        return;
    lanes *all = self->all;
    pthread_mutex_lock(&all->lock);
    all->lanes_wanting_core++;
    while (all->free_cores == 0)
        pthread_cond_wait(&all->core_ready, &all->lock);
    all->lanes_wanting_core--;
    set_core(self, true);
    wake_next(all);
    pthread_mutex_unlock(&all->lock);
}

/* ---- Starting and stopping ---- */

void lanes_init(lanes *self) {
    *self = (lanes){
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .work_ready = PTHREAD_COND_INITIALIZER,
        .core_ready = PTHREAD_COND_INITIALIZER,
        .job_done = PTHREAD_COND_INITIALIZER,
    };
    TAILQ_INIT(&self->queues[JOB_URGENT]);
    TAILQ_INIT(&self->queues[JOB_BACKGROUND]);
}

void lanes_destroy(lanes *self) {
    lanes_stop(self);
    pthread_cond_destroy(&self->work_ready);
    pthread_cond_destroy(&self->core_ready);
    pthread_cond_destroy(&self->job_done);
    pthread_mutex_destroy(&self->lock);
}

static osp_status provide_queue(lanes *self, lane *member) {
    return member->io ? OSP_OK
                      : io_queue_open(self->io, self->block_bytes, member->own_scratch,
                                      lane_scratch_bytes(self->shape), &member->io);
}

osp_status lanes_provide_io(lanes *self, io_choice choice) {
    if (!self->io)
        TRY(io_choose(choice, &self->io));
    for (uint32_t i = 0; i < self->started; i++)
        TRY(provide_queue(self, &self->members[i]));
    return OSP_OK;
}

static osp_status start_lane(lanes *self, lane *member, char *scratch) {
    *member = (lane){.all = self, .own_scratch = scratch};
    TRY(order_event_create(self->store->device, &member->event));
    if (self->io)
        TRY(provide_queue(self, member));
    /* Signals are the application's, so lanes begin with all of them blocked. */
    sigset_t all_signals, callers;
    sigfillset(&all_signals);
    pthread_sigmask(SIG_SETMASK, &all_signals, &callers);
    int error = pthread_create(&member->thread, NULL, lane_main, member);
    pthread_sigmask(SIG_SETMASK, &callers, NULL);
    if (error)
        return FAIL(OSP_ERROR_MEMORY, "a worker thread could not start: %s", strerror(error));
    self->started++;
    return OSP_OK;
}

osp_status lanes_start(lanes *self, lane_shape shape) {
    assert(!self->members);
    uint64_t scratch_bytes = lane_scratch_bytes(shape);
    self->shape = shape;
    self->free_cores = shape.threads;
    self->stopping = false;
    self->members = calloc(shape.lanes, sizeof *self->members);
    if (!self->members)
        return FAIL_NO_MEMORY();
    osp_status status =
        block_create(self->store, OSP_TIER_HOST, shape.lanes * scratch_bytes, &self->staging);
    for (uint32_t i = 0; i < shape.lanes && status == OSP_OK; i++)
        status = start_lane(self, &self->members[i], self->staging.memory + i * scratch_bytes);
    if (status != OSP_OK)
        lanes_stop(self);
    return status;
}

void lanes_stop(lanes *self) {
    if (!self->members)
        return;
    pthread_mutex_lock(&self->lock);
    self->stopping = true;
    pthread_cond_broadcast(&self->work_ready);
    pthread_mutex_unlock(&self->lock);
    for (; self->started > 0; self->started--)
        pthread_join(self->members[self->started - 1].thread, NULL);
    for (uint32_t i = 0; i < self->shape.lanes; i++) {
        io_queue_close(self->members[i].io);
        order_event_destroy(self->store->device, &self->members[i].event);
    }
    block_destroy(self->store, &self->staging);
    free(self->members);
    self->members = NULL;
}

/* ---- Jobs ---- */

osp_status lanes_submit(lanes *self, job *work, uint64_t first, uint64_t end,
                        job_priority priority) {
    assert(!work->busy && self->members);
    if (first == end)
        return OSP_OK;
    TRY(order_set_gate(self->store->device, &work->gate));
    pthread_mutex_lock(&self->lock);
    work->next = first;
    work->end = end;
    work->begun = work->used_disk = false;
    work->busy = true;
    self->busy_jobs++;
    enqueue(self, work, priority);
    wake_next(self);
    pthread_mutex_unlock(&self->lock);
    return OSP_OK;
}

void lanes_hurry(lanes *self, job *work) {
    pthread_mutex_lock(&self->lock);
    if (work->queue == &self->queues[JOB_BACKGROUND]) {
        dequeue(work);
        enqueue(self, work, JOB_URGENT);
    }
    pthread_mutex_unlock(&self->lock);
}

bool lanes_withdraw(lanes *self, job *work) {
    pthread_mutex_lock(&self->lock);
    bool untouched = work->queue && !work->begun;
    if (untouched) {
        dequeue(work);
        retire(self, work);
    }
    pthread_mutex_unlock(&self->lock);
    return untouched;
}

osp_status lanes_poll_interrupt(lanes *self) {
    if (self->options.interrupted && self->options.interrupted(self->options.context))
        return FAIL(OSP_INTERRUPTED, "interrupted");
    return OSP_OK;
}

static struct timespec next_poll(void) {
    struct timespec time;
    clock_gettime(CLOCK_REALTIME, &time);
    time.tv_nsec += INTERRUPT_POLL_NS;
    time.tv_sec += time.tv_nsec / 1000000000;
    time.tv_nsec %= 1000000000;
    return time;
}

static osp_status wait_for(lanes *self, job *work, bool interruptible) {
    double start = clock_seconds(), polled = start;
    osp_status status = OSP_OK;
    pthread_mutex_lock(&self->lock);
    if (work && work->queue && !self->for_ranks) {
        dequeue(work);
        work->queue = &self->queues[JOB_URGENT];
        TAILQ_INSERT_HEAD(work->queue, work, link);
    }
    while (status == OSP_OK && (work ? work->busy : self->busy_jobs > 0)) {
        /* Timed by the wall clock, which may jump: that moves only a poll, never a wake-up. */
        struct timespec deadline = next_poll();
        pthread_cond_timedwait(&self->job_done, &self->lock, &deadline);
        if (!work || !work->busy) {
            lanes_note_wait(self, work ? cause_of(self, work) : self->last_retired, start);
            start = clock_seconds();
        }
        if (interruptible && clock_seconds() - polled >= INTERRUPT_POLL_NS * 1e-9) {
            pthread_mutex_unlock(&self->lock);
            status = lanes_poll_interrupt(self);
            polled = clock_seconds();
            pthread_mutex_lock(&self->lock);
        }
    }
    if (status == OSP_OK)
        status = error_restore(&self->failure);
    pthread_mutex_unlock(&self->lock);
    return status;
}

osp_status lanes_wait(lanes *self, job *work) {
    return wait_for(self, work, false);
}

osp_status lanes_wait_interruptibly(lanes *self, job *work) {
    return wait_for(self, work, true);
}

osp_status lanes_run(lanes *self, osp_status (*run)(lane *, void *, uint64_t), void *context,
                     uint64_t first, uint64_t end) {
    job work = {.run = run, .context = context};
    osp_status status = lanes_submit(self, &work, first, end, JOB_URGENT);
    if (status == OSP_OK)
        status = lanes_wait(self, &work);
    order_event_destroy(self->store->device, &work.gate);
    return status;
}

osp_status lanes_failure(lanes *self) {
    pthread_mutex_lock(&self->lock);
    osp_status status = error_restore(&self->failure);
    pthread_mutex_unlock(&self->lock);
    return status;
}

void lanes_fail(lanes *self, osp_status status) {
    pthread_mutex_lock(&self->lock);
    error_save(&self->failure, status);
    pthread_mutex_unlock(&self->lock);
}
