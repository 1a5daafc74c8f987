package cofferdam

// #include <cofferdam.h>
import "C"

import (
	"context"
	"errors"
	"math"
	"sync"
	"time"
)

// A watcher ends a domain's call when that call's context ends. It serves one call after another,
// and keeps what it can between them, since an allocation costs as much as a short call.
type watcher struct {
	canceller *C.cofferdam_canceller
	// The method value of cancel.
	onEnd func()

	ctx         context.Context
	hasDeadline bool
	forget      func() bool
	cancelling  sync.WaitGroup
}

// start watches ctx until stop, and returns the seconds to its deadline, or infinity.
func (w *watcher) start(ctx context.Context, domain *C.cofferdam_domain) (float64, error) {
	if err := ctx.Err(); err != nil {
		return 0, err
	}
	left := math.Inf(1)
	deadline, hasDeadline := ctx.Deadline()
	if hasDeadline {
		if left = time.Until(deadline).Seconds(); left <= 0 {
			return 0, context.DeadlineExceeded
		}
	}
	if w.canceller == nil {
		var made *C.cofferdam_canceller
		if err := check(func() status { return C.cofferdam_canceller_new(domain, &made) }); err != nil {
			return 0, err
		}
		w.canceller, w.onEnd = made, w.cancel
	}
	w.ctx, w.hasDeadline = ctx, hasDeadline
	w.cancelling.Add(1)
	w.forget = context.AfterFunc(ctx, w.onEnd)
	return left, nil
}

func (w *watcher) cancel() {
	defer w.cancelling.Done()
	// The domain's own deadline ends the call as a timeout, which its counters then show.
	if !w.hasDeadline || !errors.Is(w.ctx.Err(), context.DeadlineExceeded) {
		C.cofferdam_cancel(w.canceller)
	}
}

// stop returns once the context can no longer end a call.
func (w *watcher) stop() {
	if w.forget() {
		w.cancelling.Done()
	} else {
		w.cancelling.Wait()
		C.cofferdam_cancel_withdraw(w.canceller)
	}
	w.ctx, w.forget = nil, nil
}
