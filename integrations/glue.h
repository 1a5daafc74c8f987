/* What the hosts' halves of the integrations share. */
#ifndef GLUE_H
#define GLUE_H

#include <cofferdam.h>
#include <stdlib.h>

/* A policy with no files at all, on the engine that COFFERDAM_ENGINE names, if it is set. */
static inline cofferdam_status new_policy(double deadline, cofferdam_policy **policy) {
    const char *engine = getenv("COFFERDAM_ENGINE");
    cofferdam_status status = cofferdam_policy_new(policy);
    if (!status && engine)
        status = cofferdam_policy_engine(*policy, engine);
    if (!status)
        status = cofferdam_policy_hide(*policy, "/");
    return status ? status : cofferdam_policy_timeout(*policy, deadline);
}

/* A domain, and a region through which it takes its work and gives its results. */
struct worker {
    cofferdam_domain *domain;
    cofferdam_region *region;
    cofferdam_value region_in_guest;
    void *shared;
};

static inline void free_worker(struct worker *worker) {
    if (worker->domain)
        cofferdam_domain_free(worker->domain);
    if (worker->region)
        cofferdam_region_free(worker->region);
    *worker = (struct worker){0};
}

static inline cofferdam_status new_worker(cofferdam_image *image, size_t size, struct worker *worker) {
    cofferdam_ptr ptr;
    cofferdam_span span;
    cofferdam_status status;
    *worker = (struct worker){0};
    if ((status = cofferdam_domain_new(image, COFFERDAM_PERSISTENT, &worker->domain)) ||
        (status = cofferdam_region_new(size, &worker->region)) ||
        (status = cofferdam_domain_grant(worker->domain, worker->region, COFFERDAM_READ_WRITE)) ||
        (status = cofferdam_region_ptr(worker->region, &ptr)) ||
        (status = cofferdam_region_span(worker->region, &span))) {
        free_worker(worker);
        return status;
    }
    worker->region_in_guest = cofferdam_pointer(ptr), worker->shared = span.data;
    return COFFERDAM_OK;
}

/* The guest can change the region at any time, so the host takes each value once, then checks it. */
#define TAKE(field) (*(const volatile __typeof__(field) *)&(field))

#endif
