package cofferdam

import (
	"context"
	"sync"
)

// A Pool lends up to a fixed number of domains to goroutines. Each use starts from the same state,
// so none sees another's data. It is safe for concurrent use.
type Pool struct {
	library *Library
	setUp   func(context.Context, *Domain) error
	// Holds a token for each domain in use.
	inUse   chan struct{}
	closing chan struct{}
	once    sync.Once

	mutex sync.Mutex
	idle  []*Domain
}

// NewPool returns a pool that makes its domains when they are first needed. setUp, unless it is nil,
// runs once in each, and every use starts from the state that it leaves.
func (l *Library) NewPool(size int, setUp func(context.Context, *Domain) error) (*Pool, error) {
	if size < 1 {
		return nil, invalid("a pool of %d domains would wait for ever: give it 1 or more", size)
	}
	return &Pool{library: l, setUp: setUp, inUse: make(chan struct{}, size), closing: make(chan struct{})}, nil
}

// Call makes one call, as Domain.Call does. A Pointer that it returns is stale: use Do to follow one.
func (p *Pool) Call(ctx context.Context, function *Func, arguments ...any) (result Value, err error) {
	err = p.Do(ctx, func(domain *Domain) (err error) {
		result, err = domain.Call(ctx, function, arguments...)
		return err
	})
	return result, err
}

// Do waits for a domain, or for ctx to end, and gives it to work. The domain is then rolled back,
// even if work panics.
func (p *Pool) Do(ctx context.Context, work func(*Domain) error) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	select {
	case p.inUse <- struct{}{}:
		defer func() { <-p.inUse }()
	case <-p.closing:
		return closed("the pool has been closed")
	case <-ctx.Done():
		return ctx.Err()
	}
	owner, err := p.get(ctx)
	if err != nil {
		return err
	}
	defer p.put(owner)
	return lend(owner, work)
}

// lend gives work a handle of its own, which is useless once work has returned.
func lend(owner *Domain, work func(*Domain) error) error {
	lent := &Domain{instance: owner.instance, isLent: true}
	defer lent.take()
	return work(lent)
}

func (p *Pool) get(ctx context.Context) (*Domain, error) {
	select {
	case <-p.closing:
		return nil, closed("the pool has been closed")
	default:
	}
	p.mutex.Lock()
	if last := len(p.idle) - 1; last >= 0 {
		defer p.mutex.Unlock()
		domain := p.idle[last]
		p.idle = p.idle[:last]
		return domain, nil
	}
	p.mutex.Unlock()

	domain, err := p.library.NewDomain()
	if err != nil || p.setUp == nil {
		return domain, err
	}
	// This does nothing once the set-up has succeeded.
	defer domain.Close()
	if err := lend(domain, func(lent *Domain) error { return p.setUp(ctx, lent) }); err != nil {
		return nil, err
	}
	if err := domain.Checkpoint(); err != nil {
		return nil, err
	}
	return &Domain{instance: domain.take()}, nil
}

// put keeps a domain for the next user. One that cannot be rolled back is replaced.
func (p *Pool) put(domain *Domain) {
	if domain.Rollback() != nil {
		domain.Close()
		return
	}
	p.mutex.Lock()
	defer p.mutex.Unlock()
	p.idle = append(p.idle, domain)
}

// Close turns away those who wait, waits for the work in progress, and frees the domains.
func (p *Pool) Close() error {
	p.once.Do(func() {
		close(p.closing)
		for range cap(p.inUse) {
			p.inUse <- struct{}{}
		}
		for _, domain := range p.idle {
			domain.Close()
		}
	})
	return nil
}
